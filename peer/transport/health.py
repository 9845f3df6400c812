"""gRPC's standard health and reflection services, for tools such as grpcurl.

They are unsigned, and tell nothing that is not public: that the daemon is up, and the protos. They
are for trusted callers, and count towards each one's limits like any other call.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from peer.transport import channel  # noqa: F401  # isort: skip
import grpc
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

Admit = Callable[[grpc.ServicerContext], AbstractContextManager[None]]


def add_to(server: grpc.Server, service_names: Sequence[str], admit: Admit) -> None:
    """Call this before the server starts."""
    reflector = reflection.ReflectionServicer(
        [*service_names, health.SERVICE_NAME, reflection.SERVICE_NAME]
    )

    def check(requests: Iterator[Any], context: grpc.ServicerContext) -> Any:
        with admit(context):
            service = next(requests, health_pb2.HealthCheckRequest()).service
        if service and service not in service_names:
            context.abort(grpc.StatusCode.NOT_FOUND, "there is no such service")
        return health_pb2.HealthCheckResponse(status=health_pb2.HealthCheckResponse.SERVING)

    def reflect(requests: Iterator[Any], context: grpc.ServicerContext) -> Iterator[Any]:
        with admit(context):
            yield from reflector.ServerReflectionInfo(requests, context)

    checking = grpc.stream_unary_rpc_method_handler(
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
