// Signing and verifying messages.
import * as crypto from "node:crypto";
import {
  create,
  type DescMessage,
  fromBinary,
  type MessageInitShape,
  toBinary,
} from "@bufbuild/protobuf";
import { Breach, type Card, check, type Identity, prefixed, sha256 } from "./card.js";
import { HeaderSchema, type Signed, SignedSchema } from "./gen/peer/v1/envelope_pb.js";

const PREFIX = "peer.v1.Header:";
const KEPT_IN_LEDGERS = ["PriceOffer", "Contract", "Acceptance", "Settlement", "Countersignature"];
const MAX_RECORD_BYTES = 16 * 2 ** 10;
const MAX_QUOTED_BYTES = 3 * 2 ** 20;

/** An envelope that is quoted, or put in a receipt, holds no unknown fields. */
export const bare = ({ header, body, signature }: Signed) =>
  create(SignedSchema, { header, body, signature });

export const encode = <T extends DescMessage>(type: T, fields: MessageInitShape<T>): Uint8Array =>
  toBinary(type, create(type, fields));

export function decode<T extends DescMessage>(type: T, content: Uint8Array) {
  try {
    return fromBinary(type, content);
  } catch {
    throw new Breach("REASON_MALFORMED");
  }
}

export function sign(
  self: Pick<Identity, "key" | "card">,
  recipient: string,
  type: DescMessage,
  body: Uint8Array,
  requestId: Uint8Array,
  sentAt = BigInt(Date.now()) * 1000n,
): Signed {
  const parties = { sender: self.card.id, recipient };
  const header = encode(HeaderSchema, {
    version: 1,
    type: type.typeName,
    ...parties,
    sentAt,
    requestId,
    bodyDigest: sha256(body),
  });
  return create(SignedSchema, {
    header,
    body,
    signature: crypto.sign(null, prefixed(PREFIX, header), self.key),
  });
}

/** Only a contract's commitment or a settlement's proof may take a message past 16 KiB. */
function fits(signed: Signed, type: DescMessage) {
  const excess = toBinary(SignedSchema, signed).length - MAX_RECORD_BYTES;
  if (excess <= 0 || excess > MAX_QUOTED_BYTES) return excess <= 0;
  const body = decode(type, signed.body) as { commitment?: Signed; proof?: Signed[] };
  const quoted = body.commitment ? [body.commitment] : (body.proof ?? []);
  return excess <= quoted.reduce((total, each) => total + each.body.length, 0);
}

/** Checks 2 to 8 of the protocol. A failure's message is the reason's name. */
export function verify<T extends DescMessage>(
  signed: Signed,
  type: T,
  sender: Card,
  recipient: string,
) {
  const header = decode(HeaderSchema, signed.header);
  check(header.version === 1, "REASON_UNSUPPORTED_VERSION");
  check(header.sender === sender.file.id, "REASON_WRONG_SENDER");
  check(
    crypto.verify(null, prefixed(PREFIX, signed.header), sender.key, signed.signature),
    "REASON_ALTERED",
  );
  check(sha256(signed.body).equals(header.bodyDigest), "REASON_ALTERED");
  check(header.recipient === recipient, "REASON_WRONG_RECIPIENT");
  check(header.type === type.typeName, "REASON_WRONG_TYPE");
  check(header.requestId.length === 16, "REASON_MALFORMED");
  check(!KEPT_IN_LEDGERS.includes(type.name) || fits(signed, type), "REASON_TOO_LARGE");
  return { signed, header, body: decode(type, signed.body) };
}
