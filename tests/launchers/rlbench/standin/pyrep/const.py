import enum

RenderMode = enum.Enum("RenderMode", ["OPENGL", "OPENGL3", "OPENGL3_WINDOWED"])
