<?xml version="1.0" encoding="UTF-8"?>
<!-- Made by: netgenerate, with a grid of one junction, arms of 100 m and a traffic light -->
<net version="1.20" junctionCornerDetail="5" limitTurnSpeed="5.50">
    <location netOffset="0.00,0.00" convBoundary="0.00,0.00,200.00,200.00" origBoundary="0.00,0.00,200.00,200.00" projParameter="!"/>
    <edge id="A0bottom0" from="A0" to="bottom0" priority="-1">
        <lane id="A0bottom0_0" index="0" speed="13.89" length="100.00" shape="98.40,92.80 98.40,0.00"/>
    </edge>
    <edge id="A0left0" from="A0" to="left0" priority="-1">
        <lane id="A0left0_0" index="0" speed="13.89" length="100.00" shape="92.80,101.60 0.00,101.60"/>
    </edge>
    <edge id="A0right0" from="A0" to="right0" priority="-1">
        <lane id="A0right0_0" index="0" speed="13.89" length="100.00" shape="107.20,98.40 200.00,98.40"/>
    </edge>
    <edge id="A0top0" from="A0" to="top0" priority="-1">
        <lane id="A0top0_0" index="0" speed="13.89" length="100.00" shape="101.60,107.20 101.60,200.00"/>
    </edge>
    <edge id="bottom0A0" from="bottom0" to="A0" priority="-1">
        <lane id="bottom0A0_0" index="0" speed="13.89" length="100.00" shape="101.60,0.00 101.60,92.80"/>
    </edge>
    <edge id="left0A0" from="left0" to="A0" priority="-1">
        <lane id="left0A0_0" index="0" speed="13.89" length="100.00" shape="0.00,98.40 92.80,98.40"/>
    </edge>
    <edge id="right0A0" from="right0" to="A0" priority="-1">
        <lane id="right0A0_0" index="0" speed="13.89" length="100.00" shape="200.00,101.60 107.20,101.60"/>
    </edge>
    <edge id="top0A0" from="top0" to="A0" priority="-1">
        <lane id="top0A0_0" index="0" speed="13.89" length="100.00" shape="98.40,200.00 98.40,107.20"/>
    </edge>
    <tlLogic id="A0" type="static" programID="0" offset="0">
        <phase duration="42" state="GGgrrrGGgrrr"/>
        <phase duration="3"  state="yyyrrryyyrrr"/>
        <phase duration="42" state="rrrGGgrrrGGg"/>
        <phase duration="3"  state="rrryyyrrryyy"/>
    </tlLogic>
    <junction id="A0" type="traffic_light" x="100.00" y="100.00" incLanes="top0A0_0 right0A0_0 bottom0A0_0 left0A0_0" intLanes="" shape="96.80,107.20 103.20,107.20 103.64,104.98 104.20,104.20 104.98,103.64 105.98,103.31 107.20,103.20 107.20,96.80 104.98,96.36 104.20,95.80 103.64,95.02 103.31,94.02 103.20,92.80 96.80,92.80 96.36,95.02 95.80,95.80 95.02,96.36 94.02,96.69 92.80,96.80 92.80,103.20 95.02,103.64 95.80,104.20 96.36,104.98 96.69,105.98">
        <request index="0"  response="000000000000" foes="000100010000"/>
        <request index="1"  response="000000000000" foes="111100110000"/>
        <request index="2"  response="000011000000" foes="110011110000"/>
        <request index="3"  response="000010000000" foes="100010000000"/>
        <request index="4"  response="000110000111" foes="100110000111"/>
        <request index="5"  response="011110000110" foes="011110000110"/>
        <request index="6"  response="000000000000" foes="010000000100"/>
        <request index="7"  response="000000000000" foes="110000111100"/>
        <request index="8"  response="000000000011" foes="110000110011"/>
        <request index="9"  response="000000000010" foes="000000100010"/>
        <request index="10" response="000111000110" foes="000111100110"/>
        <request index="11" response="000110011110" foes="000110011110"/>
    </junction>
    <junction id="bottom0" type="dead_end" x="100.00" y="0.00" incLanes="A0bottom0_0" intLanes="" shape="100.00,0.00 96.80,0.00 100.00,0.00" fringe="outer"/>
    <junction id="left0" type="dead_end" x="0.00" y="100.00" incLanes="A0left0_0" intLanes="" shape="0.00,100.00 0.00,103.20 0.00,100.00" fringe="outer"/>
    <junction id="right0" type="dead_end" x="200.00" y="100.00" incLanes="A0right0_0" intLanes="" shape="200.00,100.00 200.00,96.80 200.00,100.00" fringe="outer"/>
    <junction id="top0" type="dead_end" x="100.00" y="200.00" incLanes="A0top0_0" intLanes="" shape="100.00,200.00 103.20,200.00 100.00,200.00" fringe="outer"/>
    <connection from="bottom0A0" to="A0right0" fromLane="0" toLane="0" tl="A0" linkIndex="6" dir="r" state="O"/>
    <connection from="bottom0A0" to="A0top0" fromLane="0" toLane="0" tl="A0" linkIndex="7" dir="s" state="O"/>
    <connection from="bottom0A0" to="A0left0" fromLane="0" toLane="0" tl="A0" linkIndex="8" dir="l" state="o"/>
    <connection from="left0A0" to="A0bottom0" fromLane="0" toLane="0" tl="A0" linkIndex="9" dir="r" state="o"/>
    <connection from="left0A0" to="A0right0" fromLane="0" toLane="0" tl="A0" linkIndex="10" dir="s" state="o"/>
    <connection from="left0A0" to="A0top0" fromLane="0" toLane="0" tl="A0" linkIndex="11" dir="l" state="o"/>
    <connection from="right0A0" to="A0top0" fromLane="0" toLane="0" tl="A0" linkIndex="3" dir="r" state="o"/>
    <connection from="right0A0" to="A0left0" fromLane="0" toLane="0" tl="A0" linkIndex="4" dir="s" state="o"/>
    <connection from="right0A0" to="A0bottom0" fromLane="0" toLane="0" tl="A0" linkIndex="5" dir="l" state="o"/>
    <connection from="top0A0" to="A0left0" fromLane="0" toLane="0" tl="A0" linkIndex="0" dir="r" state="O"/>
    <connection from="top0A0" to="A0bottom0" fromLane="0" toLane="0" tl="A0" linkIndex="1" dir="s" state="O"/>
    <connection from="top0A0" to="A0right0" fromLane="0" toLane="0" tl="A0" linkIndex="2" dir="l" state="o"/>
</net>
