import assert from "node:assert/strict";
import { createPrivateKey } from "node:crypto";
import { test } from "node:test";
import { create, toBinary } from "@bufbuild/protobuf";
import { unpack } from "./arrays.js";
import { Breach, base64, readCard } from "./card.js";
import { channels, checkSameDraw, codebook, columnsOf, inPreview, readCells, rungOf } from "./columns.js";
import { judge, opener } from "./commitments.js";
import { decode, sign, verify } from "./envelope.js";
import { readJson } from "./files.js";
import { ArraySchema, ElementType } from "./gen/peer/v1/array_pb.js";
import { ColumnListingSchema } from "./gen/peer/v1/columns_pb.js";
import { SignedSchema } from "./gen/peer/v1/envelope_pb.js";
import {
  CatalogSchema,
  ChunkSchema,
  ContractSchema,
  PriceOfferSchema,
  ReceiptSchema,
} from "./gen/peer/v1/market_pb.js";
import { decoded } from "./holdings.js";
import { receiptOf } from "./receipt.js";
import { rise } from "./scopes.js";

const vectors = (name: string) => readJson(`../../vectors/${name}.json`);
const bytes = (text: string) => Buffer.from(text, "base64");
const expect = (valid: boolean, run: () => unknown, name: string) =>
  valid ? run() : assert.throws(run, Error, name);

test("cards", () => {
  for (const { name, valid, file } of vectors("cards").cases)
    expect(valid, () => readCard(file), name);
});

test("times", () => {
  for (const { name, chunk, times } of vectors("times").cases) {
    const read = () => readCells([decode(ChunkSchema, bytes(chunk))], 1, { k: 2, keep: 1 });
    if (times) assert.deepEqual([...read().keys()].map(String), times, name);
    else assert.throws(read, Breach, name);
  }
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

const assertClose = (found: (number | undefined)[], values: number[]) => {
  assert.equal(found.length, values.length);
  values.forEach((value, at) => assert.ok(Math.abs(found[at]! - value) < 1e-6, `value ${at}`));
};

test("decodings", () => {
  const levels = (values: number[]) => ({
    elementType: ElementType.FLOAT64,
    shape: [1, 16],
    data: new Uint8Array(Float64Array.from(values).buffer),
  });
  for (const given of vectors("columns").decodings) {
    const [centres, shares] = [given.centres, given.shares].map(levels);
    const listed = create(ColumnListingSchema, { names: ["x"], centres, shares });
    const channel = channels(given.history_rows, 1)[rungOf(given.epsilon)];
    const codes = given.counts.flatMap((count: number, code: number) => Array(count).fill(code));
    assertClose(codebook(listed, 0, channel, codes).values, given.values);
  }
});

test("agreements", () => {
  for (const given of vectors("columns").agreements) {
    const chain = channels(given.history_rows, 1);
    const [shownAt, soldAt] = [given.preview_epsilon, given.epsilon].map((e) => chain[rungOf(e)]);
    const cells = (zeros: number) =>
      new Map(
        Array.from({ length: given.cells }, (_, row) => [
          BigInt(row),
          [row < zeros ? 0 : soldAt.k - 1],
        ]),
      );
    const run = (agreed: number) =>
      checkSameDraw(cells(agreed), soldAt, cells(given.cells), shownAt);
    [given.fewest, given.most].forEach(run);
    assert.throws(() => run(given.fewest - 1), Breach);
    if (given.most < given.cells) assert.throws(() => run(given.most + 1), Breach);
  }
});

test("counts", () => {
  for (const given of vectors("scopes").counts)
    assertClose([rise(given.rows, given.epsilon)], [given.new]);
});

test("the worked deal", () => {
  const given = vectors("deal");
  const calls: { call: string; request: string; replies: string[] }[] = given.calls;
  const made = (name: string) => calls.filter(({ call }) => call === name);
  const body = (signed: string) => decode(SignedSchema, bytes(signed)).body;
  const listed = columnsOf(decode(CatalogSchema, body(calls[0].replies[0])).listings[0])!;
  const deliveries = made("Agree").flatMap(({ request }, at) => {
    const open = opener(decode(ContractSchema, body(request)));
    const chunks = made("Deliver")[at].replies.map((reply) => decode(ChunkSchema, body(reply)));
    return chunks.map((chunk) => ({ rung: rungOf(3), cells: open(chunk) }));
  });
  const found = [...decoded(listed, 0, deliveries)].sort(([a], [b]) => Number(a - b));
  assertClose(
    found.map(([, value]) => value),
    given.values,
  );
});

test("disputes", () => {
  for (const { name, kind, at_fault, file } of vectors("disputes").cases) {
    const evidence = decode(ReceiptSchema, bytes(file.signed));
    assert.deepEqual(receiptOf(evidence), file, name);
    if (kind === "columns") assert.equal(judge(evidence), at_fault, name);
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
