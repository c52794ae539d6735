"""The stand-in's world: the poses of a robot and of the nodes with a DEF name, and a sketch of what a camera sees."""

import copy
import math
import random
import re

SIDE = 64
SKY, FLOOR, MARK = bytes([230, 178, 128, 255]), bytes([128, 128, 128, 255]), bytes([0, 0, 255, 255])


def parses(text):
    balanced = all(text.count(pair[0]) == text.count(pair[1]) for pair in ("{}", "[]"))
    return text.startswith("#VRML_SIM") and balanced


def controllers(text):
    return re.findall(r'^  controller "(\w+)"', text, re.MULTILINE)


def load_errors(text):
    """It has no network and no PROTOs, and loads the world all the same."""
    for name in re.findall(r'^EXTERNPROTO "https:.*/(\w+)\.proto"', text, re.MULTILINE):
        yield "ERROR", f"Error downloading EXTERNPROTO '{name}': Cannot download, error code: 3: Host not found"
    for name in re.findall(r"^(\w+) \{", text, re.MULTILINE):
        if name not in ("WorldInfo", "Viewpoint", "Background", "DirectionalLight", "Solid", "Robot"):
            yield "ERROR", f"'world.wbt':1:1: error: Skipped unknown '{name}' node or PROTO."
    if "colour" in text:
        yield "ERROR", "'world.wbt':1:1: error: Skipped unknown 'colour' field in Solid node."
    for url in re.findall(r'url "(https:.*)"', text):
        yield "WARNING", f"ImageTexture: Cannot download '{url}', error code: 3: Host not found"


def extern_robots(text):
    robots = re.findall(r"^Robot \{$.*?^\}", text, re.MULTILINE | re.DOTALL)
    return [re.search(r'^  name "(.*)"', robot, re.MULTILINE)[1] for robot in robots if '"<extern>"' in robot]


class Scene:
    def __init__(self, text):
        self.initial = {"": {"translation": [0.0, 0.0, 0.1], "rotation": [0.0, 0.0, 1.0, 0.0]}}
        for name, place in re.findall(r"^DEF (\w+) Solid \{\n  translation (.*)", text, re.MULTILINE):
            self.initial[name] = {"translation": [float(number) for number in place.split()]}
        self.nodes = copy.deepcopy(self.initial)
        self.time, self.image = 0.0, None
        self.seed, self.noise = 0, random.Random(0)

    def step(self, request):
        for node, field, value in request["writes"]:
            if (node, field) == ("WorldInfo", "randomSeed"):
                self.seed, self.noise = value, random.Random(value)
            else:
                self.nodes[node][field] = value
        self.time += request["milliseconds"] / 1000
        if request["camera"] and request["milliseconds"]:
            self.image = self.draw().hex()
        if request["reset"]:  # Only now, so this step's frame is of the old episode.
            self.nodes, self.time = copy.deepcopy(self.initial), request["milliseconds"] / 1000
            self.noise.seed(self.seed)
        return {"nodes": self.nodes, "time": self.time, "image": self.image, "noise": self.noise.random()}

    def draw(self):
        (x, y, _), heading = self.nodes[""]["translation"], self.nodes[""]["rotation"][3]
        marked = set()
        for place in (node["translation"] for name, node in self.nodes.items() if name):
            bearing = math.remainder(math.atan2(place[1] - y, place[0] - x) - heading, math.tau)
            centre, half = round(SIDE / 2 - bearing * SIDE / 1.4), round(5 / max(math.dist(place[:2], (x, y)), 0.1))
            marked.update(range(centre - half, centre + half))
        rows = (b"".join(MARK if column in marked else ground for column in range(SIDE)) for ground in (SKY, FLOOR))
        return b"".join(row * (SIDE // 2) for row in rows)
