<routes>
    <flow id="east" from="left0A0" to="A0right0" probability="0.25" end="86400"/>
    <flow id="north" from="bottom0A0" to="A0top0" probability="0.15" end="86400"/>
</routes>
