import assert from "node:assert/strict";
import { test } from "node:test";
import { Breach } from "./card.js";
import { type Cells, checkSameDraw } from "./columns.js";

const cells = (code: (row: number) => number): Cells =>
  new Map(Array.from({ length: 1000 }, (_, row) => [BigInt(row), [code(row)]]));
const [low, high] = [
  { k: 2, keep: 0.72 },
  { k: 4, keep: 0.9 },
]; // nine cells in ten agree
const shown = cells((row) => row % 2);
const agreeing = (share: number) => cells((row) => 2 * ((row < 1000 * share ? row : row + 1) % 2));

test("one draw passes", () => {
  checkSameDraw(agreeing(0.9), high, shown, low);
  checkSameDraw(shown, low, shown, low);
});

test("another draw, a noisier one or a missing cell fails", () => {
  assert.throws(() => checkSameDraw(agreeing(0.8), high, shown, low), Breach);
  assert.throws(
    () =>
      checkSameDraw(
        cells((row) => (row ? row % 2 : 1)),
        low,
        shown,
        low,
      ),
    Breach,
  );
  assert.throws(
    () =>
      checkSameDraw(
        cells((row) => (row ? row % 2 : 255)),
        low,
        shown,
        low,
      ),
    Breach,
  );
});
