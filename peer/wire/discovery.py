"""gRPC's standard health and reflection services, for tools such as grpcurl.

Only a caller that passed the TLS handshake reaches them. Trust is not checked again on each call,
since they tell nothing that is not public: that the daemon is up, and the protos.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from peer.wire import channel  # noqa: F401  # isort: skip
import grpc
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

_THREADS = 4


def add_to(server: grpc.Server, service_names: Sequence[str]) -> None:
    """Call this before the server starts."""
    reflector = reflection.ReflectionServicer(
        [*service_names, health.SERVICE_NAME, reflection.SERVICE_NAME]
    )

    def check(request: Any, context: grpc.ServicerContext) -> Any:
        if request.service and request.service not in service_names:
            context.abort(grpc.StatusCode.NOT_FOUND, "there is no such service")
        return health_pb2.HealthCheckResponse(status=health_pb2.HealthCheckResponse.SERVING)

    def reflect(requests: Iterator[Any], context: grpc.ServicerContext) -> Any:
        return reflector.ServerReflectionInfo(requests, context)

    # A caller holds a thread for as long as it keeps a call open, so these get their own.
    threads = ThreadPoolExecutor(_THREADS)
    for handler in (check, reflect):
        vars(handler)["experimental_thread_pool"] = threads
    checking = grpc.unary_unary_rpc_method_handler(
        check,
        health_pb2.HealthCheckRequest.FromString,
        health_pb2.HealthCheckResponse.SerializeToString,
    )
    reflecting = grpc.stream_stream_rpc_method_handler(
        reflect,
        reflection_pb2.ServerReflectionRequest.FromString,
        reflection_pb2.ServerReflectionResponse.SerializeToString,
    )
    server.add_generic_rpc_handlers(
        [
            grpc.method_handlers_generic_handler(health.SERVICE_NAME, {"Check": checking}),
            grpc.method_handlers_generic_handler(
                reflection.SERVICE_NAME, {"ServerReflectionInfo": reflecting}
            ),
        ]
    )
