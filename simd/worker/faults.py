"""Exceptions as data."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import traceback
from typing import Any

from simd.worker import programs
from simd.worker.spec import WorkerSpec
from simd_client.wire import objects
from simd_client.wire.decoding import from_base64
from simd_client.wire.encoding import encode, to_base64
from simd_client.wire.simd_pb2 import Error, Value

_LONGEST_TEXT = 20_000
_LONGEST_OBJECT = 10**6
_SHORTEST_SECRET = 4
_GYMNASIUMS_KWARGS = re.compile(r" with kwargs \(\{.*?(\}\)$|\Z)", re.DOTALL | re.MULTILINE)
_GL_SYMPTOMS = re.compile(r"MUJOCO_GL|OpenGL|opengl_context|GLContext|gladLoadGL")
_MISSING_FILE = re.compile(r"Error opening file '[^/]|File [^/]\S* does not exist")
_UNEXPECTED_KEYWORD = re.compile(r"unexpected keyword argument '(\w+)'")
_PACKAGES = {
    "ale_py": "ale-py",
    "Box2D": "'gymnasium[box2d]'",
    "cv2": "opencv-python-headless",
    "gymnasium_robotics": "gymnasium-robotics",
    "mujoco": "'gymnasium[mujoco]'",
    "PIL": "pillow",
    "pygame": "'gymnasium[classic-control]'",
    "yaml": "pyyaml",
}


class Unbuildable(Exception):
    """The message says all there is to say, so no traceback is shown."""


def _clip(text: str) -> str:
    text = text.encode(errors="backslashreplace").decode()
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]}\n[...]\n{text[-half:]}"


def _message(error: BaseException, spec: WorkerSpec) -> str:
    try:
        message = _clip(str(error))
    except Exception:
        message = "(its message cannot be printed)"
    missing = next((e for e in (error, error.__cause__) if isinstance(e, ModuleNotFoundError) and e.name), None)
    if missing:
        module = (missing.name or "").partition(".")[0]
        message += (
            f"\nIf {module} is a package, run: {sys.executable} -m pip install {_PACKAGES.get(module, module)}"
            "\nIf it is your own code, list its folder under `path` in the config."
        )
    if isinstance(error, TypeError) and (key := _UNEXPECTED_KEYWORD.search(message)) and key[1] in spec["table_keys"]:
        message += f'\nFor simd\'s own {key[1]}, give the env as a table: {{"id" or "factory": ..., "{key[1]}": ...}}.'
    if _may_miss_a_relative_file(error):
        folder = os.readlink("/proc/self/cwd")  # Unlike os.getcwd(), also once it has been deleted.
        message += f"\nThe worker's folder is {folder}. Give a full path, or set `cwd` in the config."
    if spec["gl_problem"] and _GL_SYMPTOMS.search(message):
        message += f"\n{spec['gl_problem']}"
    return message


def _may_miss_a_relative_file(error: BaseException) -> bool:
    if isinstance(error, FileNotFoundError) and isinstance(error.filename, (str, os.PathLike)):
        return not os.path.isabs(error.filename)
    # MuJoCo and Gymnasium say so in words, with other types.
    in_words = isinstance(error, (OSError, ValueError)) and _MISSING_FILE.search(str(error.args[:1]))
    return isinstance(error, FileNotFoundError) or bool(in_words)


def summarize(error: BaseException, spec: WorkerSpec) -> str:
    return f"{type(error).__name__}: {_message(error, spec)}"


def for_operators(error: BaseException, spec: WorkerSpec) -> str:
    """What a trainer's code raises may quote that code, its arguments or the trainer's variables."""
    if spec["code"]:
        return f"{type(error).__name__}. Only the program that started it is told more."
    return _without_kwargs(summarize(error, spec), spec)


def log(error: BaseException, spec: WorkerSpec) -> None:
    print(type(error).__name__ if spec["code"] else _without_kwargs(_traceback(error), spec), file=sys.stderr)


def _without_kwargs(text: str, spec: WorkerSpec) -> str:
    """Logs and events are kept and passed around, and a kwarg may be a key. Its name stands for each text in it."""
    names: dict[str, str] = {}
    for part in (spec, *spec["each"]):
        values = dict(part["kwargs"])
        for name, packed in part["packed_kwargs"].items():
            with contextlib.suppress(ValueError):  # Then the env never had it.
                values[name] = from_base64(packed)
        names.update((found, name) for name, value in values.items() for found in _texts_in(value))
    text = _GYMNASIUMS_KWARGS.sub("", text)
    secrets = sorted((re.escape(found) for found in names if len(found) >= _SHORTEST_SECRET), key=len, reverse=True)
    return re.sub("|".join(secrets), lambda found: f"<{names[found[0]]}>", text) if secrets else text


def _texts_in(value: Any) -> list[str]:
    if isinstance(value, (dict, list, tuple, set, frozenset)):
        return [text for item in (value.values() if isinstance(value, dict) else value) for text in _texts_in(item)]
    if isinstance(value, str):
        return [value, repr(value)[1:-1]]
    return [repr(value)[2:-1]] if isinstance(value, bytes) else []


def type_names(error: BaseException) -> list[str]:
    return [f"{base.__module__}.{base.__name__}" for base in type(error).__mro__[:-2]]


def _traceback(error: BaseException) -> str:
    if error.__traceback__ is None:
        return ""
    return _clip("".join(traceback.format_exception(type(error), error, error.__traceback__)).rstrip())


def _arguments(error: Exception, permission: objects.Permission) -> Any:
    """Where objects cross whole, with the exception's class and attributes."""
    arguments = error.args
    if isinstance(error, OSError) and error.filename is not None:  # Its args leave out the file names.
        arguments = (error.errno, error.strerror, error.filename, None, error.filename2)
    if permission.dump and type(error).__module__ != "builtins":
        return {"base": type(error), "args": arguments, "attributes": vars(error)}
    return arguments


def serialize(error: Exception, spec: WorkerSpec) -> bytes:
    if not isinstance(error, AttributeError):  # Wrappers probe for attributes.
        programs.wait_if_one_has_died(spec.get("programs", ()))
    arguments = _arguments(error, permission := objects.permission_in(spec))
    try:
        layout, data = encode(arguments, True, permission)
    except ValueError:
        layout = data = b""
    longest = _LONGEST_OBJECT if isinstance(arguments, dict) else _LONGEST_TEXT
    args = Value(layout=layout, data=data) if len(layout) + len(data) < longest else None
    message = Error(types=type_names(error), message=_message(error, spec), traceback=_traceback(error), args=args)
    return bytes(message.SerializeToString())


def describe_start_failure(error: Exception, spec: WorkerSpec) -> dict[str, Any]:
    programs.wait_if_one_has_died(spec.get("programs", ()))
    if isinstance(error, Unbuildable):
        message, types, stack = _message(error, spec), type_names(error.__cause__ or error), ""
    else:
        message, types, stack = summarize(error, spec), type_names(error), _traceback(error)
    in_the_worker = f"\n\nIn the worker:\n{stack}" if stack else ""
    private = {"message": message + in_the_worker, "types": types, "traceback": stack}
    if isinstance(error, Unbuildable) or not spec["code"]:
        public = {"message": _without_kwargs(message, spec), "types": types, "traceback": _without_kwargs(stack, spec)}
        is_censored = (public["message"], public["traceback"]) != (message, stack)
        return {**public, "for_the_trainer": private} if is_censored else public
    # A traceback quotes the callable, and a message may quote its arguments.
    if isinstance(arguments := _arguments(error, permission := objects.permission_in(spec)), dict):
        with contextlib.suppress(ValueError):
            private["pickled"] = to_base64(arguments, True, permission)
    return {"message": for_operators(error, spec), "types": types, "traceback": "", "for_the_trainer": private}
