from typing import Any, final

from ._arguments import Surroundings
from ._load import Request

__version__: str

@final
class Lent:
    @staticmethod
    def from_dlpack(capsule: object, stream: int | None) -> Lent: ...
    @staticmethod
    def from_cuda_array(
        array: object,
        data: tuple[int, bool],
        typestr: str,
        shape: tuple[int, ...],
        strides: tuple[int, ...] | None,
        stream: int | None,
    ) -> Lent: ...

@final
class Source:
    @staticmethod
    def from_stream(capsule: object) -> Source: ...
    @staticmethod
    def from_table(capsules: tuple[object, object]) -> Source: ...
    @staticmethod
    def from_columns(columns: list[tuple[str, Lent | tuple[object, object]]]) -> Source: ...

@final
class Writer:
    def __new__(
        cls,
        location: str,
        partition_by: list[str],
        order_by: list[tuple[str, bool]],
        settings: list[tuple[str, str]],
        surroundings: Surroundings,
    ) -> Writer: ...
    def write(self, source: Source) -> None: ...
    def finish(self, last: Source | None) -> list[tuple[str, list[Any], int, int]]: ...
    def abort(self) -> None: ...

@final
class Session:
    def __new__(cls, settings: list[tuple[str, str]], surroundings: Surroundings) -> Session: ...
    def register(self, name: str, source: Source) -> None: ...
    def sql(self, statement: str) -> Table: ...

@final
class Table:
    def __arrow_c_stream__(self, requested_schema: object | None = None) -> object: ...
    def __len__(self) -> int: ...

@final
class Tensor:
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> str: ...
    @property
    def device(self) -> int | None: ...
    @property
    def key_rows(self) -> list[slice]: ...
    def __len__(self) -> int: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...

def load_tensor(
    request: Request, out: Lent | None, surroundings: Surroundings
) -> tuple[Tensor, str | None]: ...
