"""Compiler from SQLAlchemy statements to ClickHouse SQL with standard SQL semantics."""

import re
from collections.abc import Callable, Iterator
from typing import Any, Final

import msgspec
from sqlalchemy import (
    BigInteger,
    BinaryExpression,
    Case,
    Cast,
    ClauseElement,
    ColumnClause,
    ColumnElement,
    Double,
    Float,
    FromClause,
    Join,
    ScalarSelect,
    Select,
    Table,
    case,
    cast,
    literal_column,
)
from sqlalchemy.engine.default import DefaultDialect
from sqlalchemy.sql.compiler import IdentifierPreparer, SQLCompiler
from sqlalchemy.sql.functions import Function

from cachewatch_ingest.store.clickhouse.ddl import DdlBuilder
from cachewatch_ingest.store.database import InputTables

# Prefixes each column in a stored condition. It is later replaced by a table alias, or removed.
TABLE_PLACEHOLDER: Final = "@"
_CLICKHOUSE_TYPE_BY_CAST_TYPE: Final = {BigInteger: "Int64", Double: "Float64"}
# Over zero rows, these return 0 in ClickHouse but null in standard SQL.
_NULLABLE_AGGREGATES: Final = ("sum", "min", "max", "avg")
_UNSAFE_BYTE_PATTERN: Final = re.compile(rb"[^\w.-]")
_NO_LIMIT: Final = 2**62


def compile_select(
    statement: ClauseElement,
    inputs: InputTables | None,
    ddl: DdlBuilder,
    build_visibility_condition: Callable[[str], str],
) -> str:
    """Compile `statement`, filtering each table by `build_visibility_condition(table_name)`."""
    return str(_ClickHouseCompiler(statement, inputs or {}, ddl, build_visibility_condition))


def compile_condition(
    where: ColumnElement[bool], inputs: InputTables | None, ddl: DdlBuilder
) -> str:
    """Compile the condition of a delete, with `TABLE_PLACEHOLDER` before each column."""
    return str(_ClickHouseCompiler(where, inputs or {}, ddl, None))


def quote_string(text: str) -> str:
    """Quote `text`, hex-escaping all but `[A-Za-z0-9_.-]` so that no layer parses it as SQL."""
    data = text.encode(errors="surrogatepass")
    escaped = _UNSAFE_BYTE_PATTERN.sub(lambda match: rb"\x%02x" % match[0][0], data)
    return f"'{escaped.decode()}'"


class _AlwaysQuotingPreparer(IdentifierPreparer):
    def _requires_quotes(self, value: str) -> bool:
        return True


class _ClickHouseDialect(DefaultDialect):
    preparer = _AlwaysQuotingPreparer
    supports_native_boolean = True


_DIALECT: Final = _ClickHouseDialect()


class _ClickHouseCompiler(SQLCompiler):
    def __init__(
        self,
        statement: ClauseElement,
        inputs: InputTables,
        ddl: DdlBuilder,
        build_visibility_condition: Callable[[str], str] | None,
    ) -> None:
        self._inputs = inputs
        self._ddl = ddl
        self._build_visibility_condition = build_visibility_condition
        super().__init__(_DIALECT, statement, compile_kwargs={"literal_binds": True})

    def visit_select(self, select_stmt: Select[Any], *args: Any, **kw: Any) -> Any:
        assert self._build_visibility_condition, (
            "a delete condition cannot select from a stored table"
        )
        for table in (*_walk_tables(source) for source in select_stmt.get_final_froms()):
            condition = self._build_visibility_condition(table.name)
            condition = condition.replace(TABLE_PLACEHOLDER, f"{_get_table_alias(table)}.")
            select_stmt = select_stmt.where(literal_column(f"({condition})"))
        return super().visit_select(select_stmt, *args, **kw)  # type: ignore[no-untyped-call]

    def visit_table(self, table: Table, *args: Any, **kw: Any) -> str:
        return f"{self._ddl.qualify_table_name(table.name)} AS {_get_table_alias(table)}"

    def visit_column(self, column: ColumnClause[Any], *args: Any, **kw: Any) -> str:
        if isinstance(column.table, Table):
            qualifier = (
                f"{_get_table_alias(column.table)}."
                if self._build_visibility_condition
                else TABLE_PLACEHOLDER
            )
            return f'{qualifier}"{column.name}"'
        return super().visit_column(column, *args, **kw)

    def visit_binary(self, binary: BinaryExpression[Any], *args: Any, **kw: Any) -> Any:
        """Inline the rows of an input table, because chdb does not accept external tables."""
        if isinstance(binary.right, ScalarSelect):
            columns = list(binary.right.element.selected_columns)
            if (data := self._inputs.get(columns[0].table.name)) is not None:
                values_by_column = (
                    data.select([column.name for column in columns]).drop_null().to_pydict()
                )
                arrays = [
                    f"CAST('{msgspec.json.encode(values).decode()}' AS Array(Int64))"
                    for values in values_by_column.values()
                ]
                members = arrays[0] if len(arrays) == 1 else f"arrayZip({', '.join(arrays)})"
                operator = {"in_op": "IN", "not_in_op": "NOT IN"}[binary.operator.__name__]
                return f"({self.process(binary.left, **kw)} {operator} ({members}))"
        return super().visit_binary(binary, *args, **kw)  # type: ignore[no-untyped-call]

    def visit_function(self, func: Function[Any], *args: Any, **kw: Any) -> str:
        if func.name in _NULLABLE_AGGREGATES:
            return f"{func.name}OrNull{self.function_argspec(func, **kw)}"
        return super().visit_function(func, *args, **kw)

    def visit_cast(self, cast: Cast[Any], **kw: Any) -> str:
        type_name = _CLICKHOUSE_TYPE_BY_CAST_TYPE[type(cast.type)]
        return f"CAST({self.process(cast.clause, **kw)} AS Nullable({type_name}))"

    def visit_case(self, clause: Case[Any], **kw: Any) -> Any:
        """Cast mixed results to Float64, because ClickHouse has no supertype for it and Int64."""
        results = [result for _, result in clause.whens]
        if clause.else_ is not None and any(
            isinstance(result.type, Float) for result in (*results, clause.else_)
        ):
            whens = [(when, cast(result, Double)) for when, result in clause.whens]
            clause = case(*whens, value=clause.value, else_=cast(clause.else_, Double))
        return super().visit_case(clause, **kw)  # type: ignore[no-untyped-call]

    def visit_empty_set_op_expr(self, type_: Any, expand_op: Any, **kw: Any) -> str:
        return "[]"

    def limit_clause(self, select: Any, **kw: Any) -> str:
        limit = _NO_LIMIT if select._limit is None else select._limit
        return f" LIMIT {limit} OFFSET {select._offset or 0}"

    def render_literal_value(self, value: Any, type_: Any) -> str:
        if isinstance(value, str):
            return quote_string(value)
        if isinstance(value, int) and value >= 2**32:
            return f"{value}::Int64"  # The default, UInt64, has no supertype with Int64.
        return super().render_literal_value(value, type_)


def _get_table_alias(table: Table) -> str:
    """Prefix the name, because a column label would shadow it: `calls` is used as both."""
    return f"t_{table.name}"


def _walk_tables(source: FromClause) -> Iterator[Table]:
    if isinstance(source, Join):
        assert not source.isouter, "the visibility condition would make an outer join inner"
        yield from _walk_tables(source.left)
        yield from _walk_tables(source.right)
    elif isinstance(source, Table):
        yield source
