// Calling a seller: signed requests out, verified replies back.
import { randomBytes } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { type DescMessage, toBinary } from "@bufbuild/protobuf";
import * as grpc from "@grpc/grpc-js";
import { type Card, check, type Identity, readCard, sha256 } from "./card.js";
import { decode, encode, sign, verify } from "./envelope.js";
import { Reason, RefusalSchema, type Signed, SignedSchema } from "./gen/peer/v1/envelope_pb.js";
import {
  type Chunk,
  ChunkSchema,
  DeliveryRequestSchema,
  SellerService,
} from "./gen/peer/v1/market_pb.js";

const DEADLINE_MS = 10_000;
const RETRY_PAUSES_MS = [200, 800, 3_200];
const MAX_CHUNKS = 65_536;
const MAX_DELIVERY_BYTES = 2 ** 30;

const toWire = (signed: Signed) => Buffer.from(toBinary(SignedSchema, signed));
const asIs = (content: Buffer) => content;
const path = (method: string) => `/${SellerService.typeName}/${method}`;
const options = () => ({ deadline: Date.now() + DEADLINE_MS });

export class Refused extends Error {
  constructor(
    readonly reason: Reason,
    detail: string,
    /** The request and the signed refusal. */
    readonly evidence: Signed[] = [],
  ) {
    super(`the seller refused with ${Reason[reason] ?? reason}: ${JSON.stringify(detail)}`);
  }
}

export class Link {
  private readonly client: grpc.Client;

  constructor(
    readonly self: Identity,
    readonly seller: Card,
  ) {
    const own = readCard(self.card).certificate;
    const tls = grpc.credentials.createSsl(
      Buffer.from(seller.certificate),
      Buffer.from(self.tlsKey),
      Buffer.from(own),
    );
    this.client = new grpc.Client(`dns:///${seller.file.address}`, tls, {
      "grpc.ssl_target_name_override": `${seller.file.id}.peer`,
      "grpc.max_receive_message_length": 16 * 2 ** 20,
      "grpc.keepalive_time_ms": 20_000,
      "grpc.keepalive_timeout_ms": 10_000,
      "grpc.enable_retries": 0,
      "grpc.enable_http_proxy": 0,
    });
  }

  close() {
    this.client.close();
  }

  /** The body is bytes, since a deal is named by the exact bytes of its contract. */
  call<T extends DescMessage>(method: string, type: DescMessage, body: Uint8Array, replyType: T) {
    const requestId = randomBytes(16);
    return this.retrying(
      () => sign(this.self, this.seller.file.id, type, body, requestId),
      async (request) => {
        const content = await new Promise<Buffer>((resolve, reject) => {
          const done = (error: Error | null, reply?: Buffer) =>
            error ? reject(error) : resolve(reply!);
          this.client.makeUnaryRequest(path(method), toWire, asIs, request, options(), done);
        });
        return { request, ...this.verifyReply(content, replyType, request) };
      },
    );
  }

  /** Every chunk of a deal. A cut stream is taken up where it stopped. */
  fetch(deal: string) {
    const chunks: { signed: Signed; body: Chunk }[] = [];
    let bytes = 0;
    const remainder = () => encode(DeliveryRequestSchema, { deal, firstChunk: chunks.length });
    return this.retrying(
      () =>
        sign(this.self, this.seller.file.id, DeliveryRequestSchema, remainder(), randomBytes(16)),
      async (request) => {
        const stream = this.client.makeServerStreamRequest(
          path("Deliver"),
          toWire,
          asIs,
          request,
          options(),
        );
        try {
          for await (const content of stream) {
            const { signed, body: chunk } = this.verifyReply(content, ChunkSchema, request);
            bytes += content.length;
            check(
              chunk.deal === deal && chunk.index === chunks.length,
              "a chunk came out of order",
            );
            check(
              chunks.push({ signed, body: chunk }) <= MAX_CHUNKS && bytes <= MAX_DELIVERY_BYTES,
              "the delivery is too large",
            );
            if (chunk.last) break;
          }
        } finally {
          stream.on("error", () => {}).cancel();
        }
        check(chunks.at(-1)?.body.last, "the delivery ended before its last chunk");
        return chunks;
      },
    );
  }

  private async retrying<T>(
    signAnew: () => Signed,
    send: (request: Signed) => Promise<T>,
  ): Promise<T> {
    for (let attempt = 0; ; attempt++) {
      const request = signAnew();
      try {
        return await send(request);
      } catch (error) {
        if (!(error instanceof Error && "metadata" in error)) throw error;
        const refusal = this.refusalIn(error as grpc.ServiceError, request);
        const passing = !refusal || [Reason.BUSY, Reason.INTERNAL].includes(refusal.reason);
        if (!passing || attempt === RETRY_PAUSES_MS.length) {
          const advice = "check that it runs, and that it trusts this peer's card";
          throw refusal ?? new Error(`the seller did not answer; ${advice} (${error.message})`);
        }
        await sleep(RETRY_PAUSES_MS[attempt]);
      }
    }
  }

  private refusalIn(
    { metadata, details }: grpc.ServiceError,
    request: Signed,
  ): Refused | undefined {
    for (const early of [Reason.UNTRUSTED, Reason.BUSY]) {
      if (metadata.get("peer-reason")[0] === `REASON_${Reason[early]}`)
        return new Refused(early, details);
    }
    const [evidence] = metadata.get("peer-refusal-bin") as Buffer[];
    if (!evidence) return undefined;
    const { signed, body } = this.verifyReply(evidence, RefusalSchema, request);
    return new Refused(body.reason, body.detail, [request, signed]);
  }

  private verifyReply<T extends DescMessage>(content: Uint8Array, type: T, request: Signed) {
    const reply = verify(decode(SignedSchema, content), type, this.seller, this.self.card.id);
    check(
      sha256(request.header).equals(reply.header.requestDigest),
      "the reply is to another request",
    );
    return reply;
  }
}
