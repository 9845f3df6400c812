// Identities and cards.
import * as crypto from "node:crypto";
import { isDeepStrictEqual } from "node:util";
import { create, fromBinary, toBinary } from "@bufbuild/protobuf";
import * as x509 from "@peculiar/x509";
import { CardSchema, type SignedCard, SignedCardSchema } from "./gen/peer/v1/envelope_pb.js";

const PREFIX = "peer.v1.Card:";
const NAME = /^[\p{L}\p{N}_][\p{L}\p{N}\p{Mn}\p{Mc}_ .-]{0,63}$/u;
const MARK = /[\p{Mn}\p{Mc}]/u;
const UNSEEN = /[\u034f\u17b4\u17b5\u180b-\u180f\ufe00-\ufe0f\u{e0100}-\u{e01ef}]/u;
const ADDRESS = /^(?:[\w.-]{1,253}|\[[\da-fA-F:.]{2,45}\]):(\d{1,5})$/;
const DAY_MS = 86_400_000;

export type CardFile = Record<"format" | "name" | "id" | "address" | "signed", string>;

export interface Card {
  file: CardFile;
  signed: SignedCard;
  key: crypto.KeyObject;
  certificate: string;
}

/** A peer's secrets, as PEM, and its own card. */
export interface Identity {
  key: string;
  tlsKey: string;
  card: CardFile;
}

/** The other peer broke the protocol. */
export class Breach extends Error {}

export function check(condition: unknown, otherwise: string): asserts condition {
  if (!condition) throw new Breach(otherwise);
}

export const sha256 = (content: Uint8Array | string) => crypto.hash("sha256", content, "buffer");
export const hex = (content: Uint8Array) => Buffer.from(content).toString("hex");
export const base64 = (content: Uint8Array) => Buffer.from(content).toString("base64");
export const prefixed = (prefix: string, content: Uint8Array) =>
  Buffer.concat([Buffer.from(prefix), content]);

const peerId = (key: Uint8Array) => hex(sha256(key).subarray(0, 16));

export async function newIdentity(name: string): Promise<Identity> {
  const pair = crypto.generateKeyPairSync("ed25519");
  const key = Buffer.from(pair.publicKey.export({ format: "jwk" }).x!, "base64url");
  const id = peerId(key);
  const algorithm = { name: "ECDSA", namedCurve: "P-256", hash: "SHA-256" };
  const keys = await globalThis.crypto.subtle.generateKey(algorithm, true, ["sign", "verify"]);
  const certificate = await x509.X509CertificateGenerator.createSelfSigned({
    name: `CN=${id}`,
    notBefore: new Date(Date.now() - DAY_MS),
    notAfter: new Date(Date.now() + 3650 * DAY_MS),
    signingAlgorithm: algorithm,
    keys,
    extensions: [
      new x509.KeyUsagesExtension(x509.KeyUsageFlags.digitalSignature, true),
      new x509.SubjectAlternativeNameExtension([{ type: "dns", value: `${id}.peer` }]),
    ],
  });
  const fields = { version: 1, name, key, certificate: new Uint8Array(certificate.rawData) };
  const card = toBinary(
    CardSchema,
    create(CardSchema, { ...fields, issuedAt: BigInt(Date.now()) * 1000n }),
  );
  const signature = crypto.sign(null, prefixed(PREFIX, card), pair.privateKey);
  const pem = (secret: crypto.KeyObject) =>
    secret.export({ type: "pkcs8", format: "pem" }).toString();
  return {
    key: pem(pair.privateKey),
    tlsKey: pem(crypto.KeyObject.from(keys.privateKey)),
    card: verifyCard(create(SignedCardSchema, { card, signature })).file,
  };
}

export function readCard(file: CardFile): Card {
  const card = verifyCard(fromBinary(SignedCardSchema, Buffer.from(file.signed, "base64")));
  check(isDeepStrictEqual(file, card.file), "the card was edited after signing");
  return card;
}

export function verifyCard(signed: SignedCard): Card {
  const { version, name, address, key: raw, certificate } = fromBinary(CardSchema, signed.card);
  const jwk = { kty: "OKP", crv: "Ed25519", x: Buffer.from(raw).toString("base64url") };
  const key = crypto.createPublicKey({ format: "jwk", key: jwk });
  check(
    crypto.verify(null, prefixed(PREFIX, signed.card), key, signed.signature),
    "the card's signature does not match",
  );
  check(version === 1, `the card is for version ${version}`);
  check(
    NAME.test(name) && (!MARK.test(name) || (name === name.normalize() && !UNSEEN.test(name))),
    "the card's name must be up to 64 letters, digits, spaces, dots, hyphens or underscores",
  );
  check(
    !address || Number(ADDRESS.exec(address)?.[1]) < 65_536,
    "the card's address is not host:port",
  );
  const id = peerId(raw);
  const file = {
    format: "peermarket card 1",
    name,
    id,
    address,
    signed: base64(toBinary(SignedCardSchema, signed)),
  };
  return { file, signed, key, certificate: verifyCertificate(certificate, id) };
}

function verifyCertificate(der: Uint8Array, id: string): string {
  const certificate = new crypto.X509Certificate(der);
  const { publicKey, subject, issuer, subjectAltName } = certificate;
  check(
    publicKey.asymmetricKeyDetails?.namedCurve === "prime256v1",
    "the certificate's key is not P-256",
  );
  check(issuer === subject && certificate.verify(publicKey), "the certificate is not self-signed");
  check(
    subject === `CN=${id}` && subjectAltName === `DNS:${id}.peer`,
    "the certificate names another peer",
  );
  const usage = new x509.X509Certificate(certificate.toString()).getExtension(
    x509.KeyUsagesExtension,
  );
  check(
    usage?.critical && usage.usages === x509.KeyUsageFlags.digitalSignature,
    "the certificate could sign others",
  );
  return certificate.toString();
}
