import assert from "node:assert/strict";
import { createPrivateKey } from "node:crypto";
import { test } from "node:test";
import { toBinary } from "@bufbuild/protobuf";
import { unpack } from "./arrays.js";
import { base64, readCard } from "./card.js";
import { channels, inPreview } from "./columns.js";
import { decode, sign, verify } from "./envelope.js";
import { readJson } from "./files.js";
import { ArraySchema } from "./gen/peer/v1/array_pb.js";
import { SignedSchema } from "./gen/peer/v1/envelope_pb.js";
import { PriceOfferSchema, ReceiptSchema } from "./gen/peer/v1/market_pb.js";
import { receiptOf } from "./receipt.js";

const vectors = (name: string) => readJson(`../../vectors/${name}.json`);
const bytes = (text: string) => Buffer.from(text, "base64");
const expect = (valid: boolean, run: () => unknown, name: string) =>
  valid ? run() : assert.throws(run, Error, name);

test("cards", () => {
  for (const { name, valid, file } of vectors("cards").cases)
    expect(valid, () => readCard(file), name);
});

test("envelopes", () => {
  const { sender, recipient, cases } = vectors("envelopes");
  for (const { name, reason, signed } of cases) {
    const run = () =>
      verify(decode(SignedSchema, bytes(signed)), PriceOfferSchema, readCard(sender), recipient);
    // Only a seller checks the time.
    if (["", "REASON_STALE"].includes(reason)) run();
    else assert.throws(run, { message: reason }, name);
  }
});

test("signing", () => {
  const given = vectors("envelopes");
  const pkcs8 = Buffer.concat([
    Buffer.from("302e020100300506032b657004220420", "hex"),
    bytes(given.sender_seed),
  ]);
  const key = createPrivateKey({ key: pkcs8, format: "der", type: "pkcs8" }).export({
    format: "pem",
    type: "pkcs8",
  });
  const self = { key: key.toString(), card: given.sender };
  const signed = sign(
    self,
    given.recipient,
    PriceOfferSchema,
    bytes(given.offer),
    bytes(given.request_id),
    BigInt(given.now),
  );
  assert.equal(base64(toBinary(SignedSchema, signed)), given.cases[0].signed);
});

test("arrays", () => {
  for (const { name, element_type, shape, array, values } of vectors("arrays").cases) {
    const run = () => unpack(decode(ArraySchema, bytes(array)), element_type, shape).map(Number);
    if (values) assert.deepEqual(run(), values);
    else assert.throws(run, Error, name);
  }
});

test("channels", () => {
  for (const { history_rows, columns, levels, keep } of vectors("columns").channels) {
    const found = channels(history_rows, columns);
    assert.deepEqual(
      found.map(({ k }) => k),
      levels,
    );
    found.forEach((channel, rung) => assert.ok(Math.abs(channel.keep - keep[rung]) < 1e-9));
  }
});

test("previews", () => {
  for (const { name, step, history_rows, first_time, stride, shown } of vectors("columns")
    .previews) {
    const mark = (_: unknown, index: number) =>
      +inPreview(BigInt(first_time + index * stride), BigInt(step), BigInt(history_rows));
    assert.equal(Array.from(shown, mark).join(""), shown, name);
  }
});

test("receipts", () => {
  for (const { name, valid, file } of vectors("receipts").cases) {
    expect(
      valid,
      () => assert.deepEqual(receiptOf(decode(ReceiptSchema, bytes(file.signed))), file),
      name,
    );
  }
});
