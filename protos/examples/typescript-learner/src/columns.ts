// A column listing's channel, its preview runs, and the check of its delivery.
import { unpack } from "./arrays.js";
import { check } from "./card.js";
import type { ColumnCells, ColumnListing } from "./gen/peer/v1/columns_pb.js";

export const LADDER = [0.5, 1, 1.5, Math.LN10, 3, 3.5, Math.log(60), 5, 6, 7, 8];
const LEVELS = 16;
const EMPTY = 255;
const FALSE_ALARM = 1e-6;

export interface Channel {
  k: number;
  keep: number;
}

/** Each row's codes, by its time. */
export type Cells = Map<bigint, number[]>;

export const sum = (values: number[]) => values.reduce((total, value) => total + value, 0);

/** One for each rung, lowest first. */
export function channels(historyRows: number, columns: number): Channel[] {
  const m = historyRows / columns;
  const cost = Math.min(0.45, Math.max(250 / m, Math.min(0.1, 8 / Math.sqrt(m))));
  let keep = 1;
  const fromTop = LADDER.toReversed().map((epsilon) => {
    const budget = (epsilon - cost) / columns;
    const k = budget <= 2.5 ? 2 : budget <= 4.5 ? 4 : budget <= 6 ? 8 : LEVELS;
    keep = Math.min(keep, Math.expm1(budget) / (Math.expm1(budget) + k));
    return { k, keep };
  });
  return fromTop.reverse();
}

export function inPreview(time: bigint, step: bigint, historyRows: bigint): boolean {
  const round = [1n, 60n, 3_600n, 86_400n]
    .map((seconds) => seconds * 1_000_000n)
    .find((unit) => unit >= step);
  const length = 16n * (round && historyRows * step >= 2_048n * round ? round : step);
  let thin = 1n;
  while (historyRows > 524_288n * thin) thin *= 2n;
  const run = time / length - (time % length < 0n ? 1n : 0n);
  const cycle = run >> 3n;
  return (
    cycle % thin === 0n &&
    (run & 7n) === BigInt.asUintN(64, cycle * cycle * 0x9e3779b97f4a7c15n) >> 61n
  );
}

export function readCells(
  parts: (ColumnCells | undefined)[],
  columns: number,
  { k }: Channel,
): Cells {
  const cells: Cells = new Map();
  for (const part of parts) {
    const rows = part?.times?.shape[0] ?? 0;
    const codes = unpack(part?.codes, "UINT8", [rows, columns]);
    check(
      codes.every((code) => code < k || code === EMPTY),
      "a code is past this rung's levels",
    );
    unpack(part?.times, "INT64", [rows]).forEach((time, row) => {
      check(!cells.has(time), "two rows have one time");
      cells.set(time, codes.slice(row * columns, (row + 1) * columns));
    });
  }
  return cells;
}

/** Each code's expected value, less the column's mean, and the variance of those values. */
export function codebook(listing: ColumnListing, column: number, { k, keep }: Channel) {
  const [centres, shares] = [listing.centres, listing.shares].map((array) =>
    unpack(array, "FLOAT64", [listing.names.length, LEVELS]).slice(
      column * LEVELS,
      (column + 1) * LEVELS,
    ),
  );
  const mean = sum(shares.map((share, level) => share * centres[level]));
  const merged = (values: number[], code: number) =>
    sum(values.slice((code * LEVELS) / k, ((code + 1) * LEVELS) / k));
  const offsets = shares.map((share, level) => share * (centres[level] - mean));
  const frequencies = Array.from(
    { length: k },
    (_, code) => keep * merged(shares, code) + (1 - keep) / k,
  );
  const values = frequencies.map((frequency, code) => (keep * merged(offsets, code)) / frequency);
  return { values, variance: sum(values.map((value, code) => frequencies[code] * value ** 2)) };
}

/** The delivery must hold what was listed. */
export function checkComplete(sold: Cells, listing: ColumnListing, rows: bigint) {
  const { firstTime, lastTime, filled } = listing;
  check(BigInt(sold.size) === rows, `${sold.size} rows came, not ${rows}`);
  const inRange = [...sold.keys()].every((time) => firstTime <= time && time <= lastTime);
  check(inRange && sold.has(firstTime) && sold.has(lastTime), "the delivery covers other times");
  filled.forEach((count, column) => {
    const found = [...sold.values()].filter((codes) => codes[column] !== EMPTY).length;
    check(BigInt(found) === count, `column ${column + 1} has ${found} values, not ${count}`);
  });
}

/** The delivery must be the draw that was previewed. */
export function checkSameDraw(sold: Cells, soldAt: Channel, shown: Cells, shownAt: Channel) {
  const k = Math.min(soldAt.k, shownAt.k);
  let [trials, agreed] = [0, 0];
  for (const [time, codes] of shown) {
    codes.forEach((code, column) => {
      const other = sold.get(time)?.[column];
      check(
        other !== undefined && (other === EMPTY) === (code === EMPTY),
        "a previewed cell did not come",
      );
      if (code === EMPTY) return;
      trials++;
      if (Math.floor((code * k) / shownAt.k) === Math.floor((other * k) / soldAt.k)) agreed++;
    });
  }
  const copied = Math.min(soldAt.keep, shownAt.keep) / Math.max(soldAt.keep, shownAt.keep);
  const due = trials * (copied + (1 - copied) / k);
  // Chernoff's bound: an honest count is this far out with probability at most 2 exp(-surprise).
  const term = (seen: number, expected: number) => seen && seen * Math.log(seen / expected);
  const surprise = term(agreed, due) + term(trials - agreed, trials - due);
  check(
    surprise <= Math.log(2 / FALSE_ALARM),
    `${agreed} of ${trials} previewed cells agree, not about ${due.toFixed()}`,
  );
}
