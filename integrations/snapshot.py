"""Copies of a user's functions, with all that they hold, so that our calls never touch the originals.

The libraries for this are made for another process. Within one, cloudpickle gives back the original of a
class and drops the globals that `eval` reaches, and dill empties a log file by opening it again.
"""

import inspect
import io
import pickle
from abc import ABCMeta
from collections.abc import Sequence
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor

MOST_BYTES = 1 << 22  # anything larger, such as a model, is not copied
_NOT_MEMBERS = ("__dict__", "__weakref__", "_abc_impl")


@dataclass(frozen=True)
class Snapshot:
    """`state` is a pickle. `shared` has, by id, what the copies share with the originals, such as modules."""

    state: bytearray
    shared: dict[int, Any]

    def copies(self) -> list[Any]:
        """The functions as they were. Each call gives new ones, or none if they cannot be rebuilt."""
        shared = self.shared

        class Reader(pickle.Unpickler):
            def persistent_load(self, key: int) -> Any:
                return shared[key]

        try:
            return list(Reader(io.BytesIO(self.state)).load())
        except Exception:  # unpickling runs users' code
            return []


def take_snapshot(functions: Sequence[Any]) -> Snapshot | None:
    """Follows the functions' attributes and closures, and the globals and classes of their own modules.

    None if some of that cannot be copied, as with a network client, a lock or a generator.

    >>> seen = []
    >>> [twin] = take_snapshot([lambda: seen.append(1) or seen]).copies()
    >>> twin(), seen
    ([1], [])
    """
    writer = _Writer({inspect.unwrap(getattr(f, "func", f)).__module__ for f in functions})
    try:
        writer.dump(list(functions))
        return Snapshot(writer.state, writer.shared)
    except Exception:  # pickling runs the code of whatever a function holds
        return None
    finally:
        writer.clear_memo()


class _Writer(pickle.Pickler):
    def __init__(self, own_modules: set[str]) -> None:
        super().__init__(self)
        self.state = bytearray()
        self.shared: dict[int, Any] = {}
        self._own_modules = own_modules
        self._namespaces: dict[int, dict[str, Any]] = {}

    def write(self, data: Any) -> None:
        if len(self.state) + memoryview(data).nbytes > MOST_BYTES:
            raise OverflowError
        self.state += data

    def persistent_id(self, value: Any) -> int | None:
        """Pickle shows this hook every object. One that gets a number is shared with the copies."""
        if id(value) in self.shared or self._is_stateless(value):
            return id(self._share(value))
        if isinstance(value, Tensor) and value.nbytes > MOST_BYTES:  # before it is copied off its device
            raise OverflowError
        if hasattr(type(value), "__del__"):  # a copy would free what the original still uses
            raise TypeError
        return None

    def reducer_override(self, value: Any) -> Any:
        """How to rebuild what pickle would refuse or only name. Contents come last, as they may be cyclic."""
        if isinstance(value, FunctionType):
            real = self._share(value.__globals__)
            namespace = self._namespaces.setdefault(id(real), {})  # one for all of a module's functions
            names = _names_in(value.__code__) if self._is_own(value) else []
            named = {name: real[name] for name in names if name in real}
            held = {key: getattr(value, key) for key in ("__defaults__", "__kwdefaults__", "__dict__")}
            parts = (value.__code__, namespace, value.__name__, None, value.__closure__)
            return FunctionType, parts, (real, named, held), None, None, _fill_function
        if isinstance(value, CellType):
            return CellType, (), {"cell_contents": value.cell_contents}, None, None, _set_all
        if isinstance(value, type):
            members = {name: member for name, member in vars(value).items() if name not in _NOT_MEMBERS}
            for name, member in members.items():
                if name.startswith("__") and not isinstance(member, FunctionType):
                    self._share(member)  # Python's own tables, such as a dataclass's fields, are not state
            return type(value), (value.__name__, value.__bases__, {}), members, None, None, _set_all
        if isinstance(value, staticmethod | classmethod):
            return type(value), (value.__func__,)
        if isinstance(value, property):
            return property, (value.fget, value.fset, value.fdel)
        return NotImplemented

    def _share(self, value: Any) -> Any:
        return self.shared.setdefault(id(value), value)

    def _is_own(self, function: FunctionType) -> bool:
        return function.__globals__.get("__name__") in self._own_modules

    def _is_stateless(self, value: Any) -> bool:
        if isinstance(value, FunctionType):
            return not (self._is_own(value) or value.__closure__)
        if isinstance(value, type):
            plain = type(value) in (type, ABCMeta) and "__slots__" not in vars(value)
            return not (plain and value.__module__ in self._own_modules)
        return isinstance(value, ModuleType | CodeType) or type(value) is object


def _fill_function(function: FunctionType, state: tuple[dict[str, Any], ...]) -> None:
    real, named, held = state
    function.__globals__.update(real | function.__globals__ | named)
    _set_all(function, held)


def _set_all(owner: Any, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)


def _names_in(code: CodeType) -> list[str]:
    inner = [name for part in code.co_consts if isinstance(part, CodeType) for name in _names_in(part)]
    return [*code.co_names, *inner]
