from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Op(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    OP_UNSPECIFIED: _ClassVar[Op]
    RESET: _ClassVar[Op]
    STEP: _ClassVar[Op]
    STEP_AND_RESET: _ClassVar[Op]
    RENDER: _ClassVar[Op]
    GET: _ClassVar[Op]
    SET: _ClassVar[Op]
    CALL: _ClassVar[Op]
OP_UNSPECIFIED: Op
RESET: Op
STEP: Op
STEP_AND_RESET: Op
RENDER: Op
GET: Op
SET: Op
CALL: Op

class IdentifyRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Identity(_message.Message):
    __slots__ = ("daemon_id",)
    DAEMON_ID_FIELD_NUMBER: _ClassVar[int]
    daemon_id: str
    def __init__(self, daemon_id: _Optional[str] = ...) -> None: ...

class Calls(_message.Message):
    __slots__ = ("calls", "eager", "steps")
    CALLS_FIELD_NUMBER: _ClassVar[int]
    EAGER_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    calls: _containers.RepeatedCompositeFieldContainer[Call]
    eager: bool
    steps: Steps
    def __init__(self, calls: _Optional[_Iterable[_Union[Call, _Mapping]]] = ..., eager: bool = ..., steps: _Optional[_Union[Steps, _Mapping]] = ...) -> None: ...

class Steps(_message.Message):
    __slots__ = ("instances", "op", "actions")
    INSTANCES_FIELD_NUMBER: _ClassVar[int]
    OP_FIELD_NUMBER: _ClassVar[int]
    ACTIONS_FIELD_NUMBER: _ClassVar[int]
    instances: _containers.RepeatedScalarFieldContainer[str]
    op: Op
    actions: Table
    def __init__(self, instances: _Optional[_Iterable[str]] = ..., op: _Optional[_Union[Op, str]] = ..., actions: _Optional[_Union[Table, _Mapping]] = ...) -> None: ...

class Table(_message.Message):
    __slots__ = ("layout", "rows")
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    layout: bytes
    rows: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, layout: _Optional[bytes] = ..., rows: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Replies(_message.Message):
    __slots__ = ("replies", "table")
    REPLIES_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    replies: _containers.RepeatedCompositeFieldContainer[Reply]
    table: Table
    def __init__(self, replies: _Optional[_Iterable[_Union[Reply, _Mapping]]] = ..., table: _Optional[_Union[Table, _Mapping]] = ...) -> None: ...

class Call(_message.Message):
    __slots__ = ("instance", "number", "op", "argument", "timeout")
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    OP_FIELD_NUMBER: _ClassVar[int]
    ARGUMENT_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    instance: str
    number: int
    op: Op
    argument: Value
    timeout: float
    def __init__(self, instance: _Optional[str] = ..., number: _Optional[int] = ..., op: _Optional[_Union[Op, str]] = ..., argument: _Optional[_Union[Value, _Mapping]] = ..., timeout: _Optional[float] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("instance", "number", "result", "error", "loss", "more")
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    instance: str
    number: int
    result: Value
    error: Error
    loss: Loss
    more: bool
    def __init__(self, instance: _Optional[str] = ..., number: _Optional[int] = ..., result: _Optional[_Union[Value, _Mapping]] = ..., error: _Optional[_Union[Error, _Mapping]] = ..., loss: _Optional[_Union[Loss, _Mapping]] = ..., more: bool = ...) -> None: ...

class Error(_message.Message):
    __slots__ = ("types", "message", "traceback", "args")
    TYPES_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    TRACEBACK_FIELD_NUMBER: _ClassVar[int]
    ARGS_FIELD_NUMBER: _ClassVar[int]
    types: _containers.RepeatedScalarFieldContainer[str]
    message: str
    traceback: str
    args: Value
    def __init__(self, types: _Optional[_Iterable[str]] = ..., message: _Optional[str] = ..., traceback: _Optional[str] = ..., args: _Optional[_Union[Value, _Mapping]] = ...) -> None: ...

class Loss(_message.Message):
    __slots__ = ("reason", "message", "signal", "code", "ram_bytes", "log_tail", "in_call", "generation", "running", "cause", "kills_all")
    REASON_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    SIGNAL_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    RAM_BYTES_FIELD_NUMBER: _ClassVar[int]
    LOG_TAIL_FIELD_NUMBER: _ClassVar[int]
    IN_CALL_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    KILLS_ALL_FIELD_NUMBER: _ClassVar[int]
    reason: str
    message: str
    signal: str
    code: int
    ram_bytes: int
    log_tail: str
    in_call: bool
    generation: int
    running: str
    cause: str
    kills_all: bool
    def __init__(self, reason: _Optional[str] = ..., message: _Optional[str] = ..., signal: _Optional[str] = ..., code: _Optional[int] = ..., ram_bytes: _Optional[int] = ..., log_tail: _Optional[str] = ..., in_call: bool = ..., generation: _Optional[int] = ..., running: _Optional[str] = ..., cause: _Optional[str] = ..., kills_all: bool = ...) -> None: ...

class Value(_message.Message):
    __slots__ = ("layout", "data")
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    layout: bytes
    data: bytes
    def __init__(self, layout: _Optional[bytes] = ..., data: _Optional[bytes] = ...) -> None: ...

class Layout(_message.Message):
    __slots__ = ("kind", "items", "keys", "dtype", "shape", "size", "name")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        KIND_UNSPECIFIED: _ClassVar[Layout.Kind]
        NONE: _ClassVar[Layout.Kind]
        BOOL: _ClassVar[Layout.Kind]
        INT: _ClassVar[Layout.Kind]
        FLOAT: _ClassVar[Layout.Kind]
        TEXT: _ClassVar[Layout.Kind]
        BYTES: _ClassVar[Layout.Kind]
        ARRAY: _ClassVar[Layout.Kind]
        SCALAR: _ClassVar[Layout.Kind]
        FILLED: _ClassVar[Layout.Kind]
        LIST: _ClassVar[Layout.Kind]
        TUPLE: _ClassVar[Layout.Kind]
        DICT: _ClassVar[Layout.Kind]
        RECORD: _ClassVar[Layout.Kind]
        OPAQUE: _ClassVar[Layout.Kind]
    KIND_UNSPECIFIED: Layout.Kind
    NONE: Layout.Kind
    BOOL: Layout.Kind
    INT: Layout.Kind
    FLOAT: Layout.Kind
    TEXT: Layout.Kind
    BYTES: Layout.Kind
    ARRAY: Layout.Kind
    SCALAR: Layout.Kind
    FILLED: Layout.Kind
    LIST: Layout.Kind
    TUPLE: Layout.Kind
    DICT: Layout.Kind
    RECORD: Layout.Kind
    OPAQUE: Layout.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    kind: Layout.Kind
    items: _containers.RepeatedCompositeFieldContainer[Layout]
    keys: _containers.RepeatedScalarFieldContainer[str]
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    size: int
    name: str
    def __init__(self, kind: _Optional[_Union[Layout.Kind, str]] = ..., items: _Optional[_Iterable[_Union[Layout, _Mapping]]] = ..., keys: _Optional[_Iterable[str]] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., size: _Optional[int] = ..., name: _Optional[str] = ...) -> None: ...
