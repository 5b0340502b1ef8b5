"""The HTTP routes that ingest calls. Each returns 200 only once the accepted calls are durable."""

import logging
from collections import Counter
from collections.abc import Callable
from typing import Final, NamedTuple

import anyio
import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from cachewatch.call import BadRecordError
from cachewatch_ingest import otlp
from cachewatch_ingest.decoder_pool import SPOOL_MEDIA_TYPE, DecoderPool
from cachewatch_ingest.errors import StoreError
from cachewatch_ingest.files import ParsedBatch, parse_call_log_body
from cachewatch_ingest.group_commit import CallSink, GroupCommitter
from cachewatch_ingest.request_body import RETRY_AFTER_HEADERS, RequestBodyReader

_log: Final = logging.getLogger(__name__)
# Enough threads for group commit. More would only hold more decoded bodies in memory.
_THREAD_COUNT: Final = 8
_MAX_WAITING_REQUESTS: Final = 256


class _IngestResult(NamedTuple):
    accepted_count: int
    rejected_count: int
    response: Response


class IngestReceiver:
    def __init__(self, sink: CallSink, body_reader: RequestBodyReader) -> None:
        self._sink = sink
        self._body_reader = body_reader
        self._committer = GroupCommitter(sink)
        self._decoder_pool = DecoderPool(sink.validator)
        self._thread_limiter = anyio.CapacityLimiter(_THREAD_COUNT)
        self.response_counts: Counter[tuple[str, int]] = Counter()  # By route and status.
        self.record_counts: Counter[str] = Counter({"accepted": 0, "rejected": 0})
        self.is_failing = False

    def is_busy(self) -> bool:
        """Return whether the ingest rate is high enough for background tasks to delay it."""
        return self._decoder_pool.is_busy

    def build_routes(self) -> list[Route]:
        return [
            self._build_route("/v1/traces", self._ingest_traces, _build_otlp_error_response),
            self._build_route("/v1/calls", self._ingest_call_log, _build_json_error_response),
            self._build_route("/v1/spool", self._ingest_spool, _build_json_error_response),
        ]

    def _build_route(
        self,
        path: str,
        ingest_body: Callable[[bytes, str], _IngestResult],
        build_error_response: Callable[[HTTPException, str], Response],
    ) -> Route:
        async def handle_request(request: Request) -> Response:
            content_type = request.headers.get("content-type", "")
            try:
                result = await self._ingest_request(request, ingest_body, content_type)
            except HTTPException as error:
                response = build_error_response(error, content_type)
            else:
                self.record_counts.update(
                    {"accepted": result.accepted_count, "rejected": result.rejected_count}
                )
                response = result.response
            self.response_counts[path, response.status_code] += 1
            return response

        return Route(path, handle_request, methods=["POST"])

    async def _ingest_request(
        self,
        request: Request,
        ingest_body: Callable[[bytes, str], _IngestResult],
        content_type: str,
    ) -> _IngestResult:
        async with self._body_reader.read_body(request) as body:
            if self._thread_limiter.statistics().tasks_waiting >= _MAX_WAITING_REQUESTS:
                raise HTTPException(429, "The server is busy.", RETRY_AFTER_HEADERS)
            try:
                result = await anyio.to_thread.run_sync(
                    ingest_body, body, content_type, limiter=self._thread_limiter
                )
            except BadRecordError as error:
                raise HTTPException(400, str(error)) from None
            except StoreError as error:
                if not self.is_failing:
                    _log.error("Rejecting calls until the database is writable. %s", error)
                self.is_failing = True
                # An OTLP exporter retries after 503, but discards the batch after 500.
                raise HTTPException(
                    503, "The server cannot write to the database.", RETRY_AFTER_HEADERS
                ) from None
        self.is_failing &= not result.accepted_count
        return result

    def _ingest_traces(self, body: bytes, content_type: str) -> _IngestResult:
        media_type = otlp.parse_media_type(content_type)
        if media_type is None:
            raise HTTPException(
                415, f"Content-Type must be {otlp.PROTOBUF_MEDIA_TYPE} or {otlp.JSON_MEDIA_TYPE}."
            )
        batch, invalid_span_count, message = self._decoder_pool.decode_body(body, media_type)
        self._committer.commit_batch(batch)
        rejected_count = invalid_span_count + len(batch.rejections)
        message = message or (batch.rejections[0].reason if batch.rejections else "")
        response = Response(
            otlp.encode_success_response(media_type, rejected_count, message), media_type=media_type
        )
        return _IngestResult(len(batch.rows), rejected_count, response)

    def _ingest_call_log(self, body: bytes, content_type: str) -> _IngestResult:
        error_totals, accepted_count = ParsedBatch(), 0
        for parsed_batch in parse_call_log_body(body, content_type):
            validated_batch = self._sink.validator(parsed_batch.calls, is_backfill=True)
            self._sink.add_validated_batches([validated_batch], is_backfill=True)
            for rejection in validated_batch.rejections:
                error_totals.add_error(parsed_batch.line_numbers[rejection.index], rejection.reason)
            error_totals.merge_errors(parsed_batch)
            accepted_count += len(validated_batch.rows)
        errors = [
            {"line": error.line, "cause": error.cause} for error in sorted(error_totals.errors)
        ]
        response = Response(
            msgspec.json.encode(
                {"accepted": accepted_count, "rejected": error_totals.error_count, "errors": errors}
            ),
            400 if errors and not accepted_count else 200,
            media_type="application/json",
        )
        return _IngestResult(accepted_count, error_totals.error_count, response)

    def _ingest_spool(self, body: bytes, _: str) -> _IngestResult:
        batch = self._decoder_pool.decode_body(body, SPOOL_MEDIA_TYPE).batch
        self._committer.commit_batch(batch)
        accepted_count, rejected_count = len(batch.rows), len(batch.rejections)
        return _IngestResult(
            accepted_count,
            rejected_count,
            JSONResponse({"accepted": accepted_count, "rejected": rejected_count}),
        )


def _build_otlp_error_response(error: HTTPException, content_type: str) -> Response:
    media_type = otlp.parse_media_type(content_type) or otlp.PROTOBUF_MEDIA_TYPE
    body = otlp.encode_error_response(media_type, error.detail)
    return Response(body, error.status_code, error.headers, media_type)


def _build_json_error_response(error: HTTPException, _: str) -> Response:
    return JSONResponse({"error": error.detail}, error.status_code, error.headers)
