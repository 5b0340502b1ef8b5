"""The JSON API, and the route that executes the operations of commands."""

from collections.abc import Callable
from typing import Final

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from cachewatch.dimensions import FILTER_LABELS
from cachewatch_analysis.filtering import CallFilter
from cachewatch_app.app_context import AppContext
from cachewatch_app.errors import UserError
from cachewatch_app.operations import VERSION_MISMATCH_MESSAGE, find_operation
from cachewatch_app.operations.alerts import list_alerts
from cachewatch_app.operations.analysis import (
    ReportRequest,
    build_report,
    list_findings,
    parse_groupings,
)
from cachewatch_app.options import build_call_filter
from cachewatch_app.serializers import JsonObject, encode_json
from cachewatch_app.serializers.alerts import serialize_alert_list
from cachewatch_app.serializers.analysis import serialize_findings, serialize_report
from cachewatch_ingest.request_body import RequestBodyReader

_QUERY_PARAMETERS: Final = {*FILTER_LABELS, "since", "until", "by"}
type JsonRouteHandler = Callable[[AppContext, CallFilter, QueryParams], JsonObject]


def build_api_routes(app_context: AppContext, body_reader: RequestBodyReader) -> list[Route]:
    def build_json_route(path: str, handler: JsonRouteHandler) -> Route:
        def handle_request(request: Request) -> Response:
            query = request.query_params
            result = handler(app_context, _parse_call_filter(query), query)
            return Response(encode_json(result), media_type="application/json")

        return Route(path, handle_request)

    async def handle_operation(request: Request) -> Response:
        async with body_reader.read_body(request) as body:
            return await run_in_threadpool(
                _execute_operation, app_context, request.path_params["name"], body
            )

    return [
        build_json_route("/api/report", _get_report),
        build_json_route("/api/why", _get_findings),
        build_json_route("/api/alerts", _get_alerts),
        Route("/api/operations/{name}", handle_operation, methods=["POST"]),
    ]


def _get_report(app_context: AppContext, call_filter: CallFilter, query: QueryParams) -> JsonObject:
    request = ReportRequest(call_filter, parse_groupings(query.getlist("by")))
    return serialize_report(build_report.function(app_context, request))


def _get_findings(app_context: AppContext, call_filter: CallFilter, _: QueryParams) -> JsonObject:
    return serialize_findings(list_findings.function(app_context, call_filter))


def _get_alerts(app_context: AppContext, call_filter: CallFilter, _: QueryParams) -> JsonObject:
    return serialize_alert_list(list_alerts.function(app_context, call_filter).alerts)


def _parse_call_filter(query: QueryParams) -> CallFilter:
    if unknown_names := sorted(query.keys() - _QUERY_PARAMETERS):
        raise UserError(
            f"The query parameter {unknown_names[0]!r} is not one of "
            + ", ".join(sorted(_QUERY_PARAMETERS))
        )
    labels = {label: query.getlist(label) for label in FILTER_LABELS}
    return build_call_filter(query.get("since"), query.get("until"), **labels)


def _execute_operation(app_context: AppContext, name: str, body: bytes) -> Response:
    operation = find_operation(name)
    if operation is None:
        raise HTTPException(404, VERSION_MISMATCH_MESSAGE)
    try:
        request = msgspec.msgpack.decode(body, type=operation.request_type)
    except (msgspec.DecodeError, RecursionError) as error:
        message = f"The server cannot decode the request ({error}). {VERSION_MISMATCH_MESSAGE}"
        raise HTTPException(400, message) from None
    result = operation.function(app_context, request)
    return Response(msgspec.msgpack.encode(result), media_type="application/vnd.msgpack")
