"""Wrappers that capture a send function and its response stream, shared by all patches."""

from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator
from typing import Any

from cachewatch.internal_errors import suppress_internal_errors
from cachewatch.recorder.events import HttpExchange

# Takes the arguments of `send`, and returns None if the request is not an LLM call.
type _BeginExchange = Callable[..., HttpExchange | None]
type _CaptureResponse = Callable[[HttpExchange, Any], None]  # Takes the result of `send`.


def wrap_send(
    begin_exchange: _BeginExchange, capture_response: _CaptureResponse, send: Any
) -> Callable[..., Any]:
    begin_exchange, capture_response = (
        suppress_internal_errors(begin_exchange),
        suppress_internal_errors(capture_response),
    )

    def send_and_capture(*args: Any, **kwargs: Any) -> Any:
        exchange = begin_exchange(*args, **kwargs)
        if exchange is None:
            return send(*args, **kwargs)
        with exchange:
            response = send(*args, **kwargs)
        capture_response(exchange, response)
        return response

    return send_and_capture


def wrap_async_send(
    begin_exchange: _BeginExchange, capture_response: _CaptureResponse, send: Any
) -> Callable[..., Any]:
    begin_exchange, capture_response = (
        suppress_internal_errors(begin_exchange),
        suppress_internal_errors(capture_response),
    )

    async def send_and_capture(*args: Any, **kwargs: Any) -> Any:
        exchange = begin_exchange(*args, **kwargs)
        if exchange is None:
            return await send(*args, **kwargs)
        with exchange:
            response = await send(*args, **kwargs)
        capture_response(exchange, response)
        return response

    return send_and_capture


def wrap_stream[T](
    items: Iterable[T], capture_item: Callable[[T], None], exchange: HttpExchange
) -> Iterator[T]:
    with exchange:
        for item in items:
            capture_item(item)
            yield item
    exchange.end("complete")


async def wrap_async_stream[T](
    items: AsyncIterable[T], capture_item: Callable[[T], None], exchange: HttpExchange
) -> AsyncIterator[T]:
    iterator: Any = aiter(items)
    try:
        with exchange:
            async for item in iterator:
                capture_item(item)
                yield item
        exchange.end("complete")
    finally:
        # The library closes this wrapper, so close the wrapped generator.
        if hasattr(iterator, "athrow"):
            await iterator.aclose()
