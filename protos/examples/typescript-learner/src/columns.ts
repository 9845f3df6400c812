// A column listing's channel, its preview runs, and the check of its delivery.
import { unpack } from "./arrays.js";
import { check } from "./card.js";
import { decode } from "./envelope.js";
import { type ColumnCells, type ColumnListing, TimeGapsSchema } from "./gen/peer/v1/columns_pb.js";
import type { Chunk, Listing, MeasurementResponse } from "./gen/peer/v1/market_pb.js";

export const LADDER = [0.5, 1, 1.5, Math.LN10, 3, 3.5, Math.log(60), 5, 6, 7, 8];
const LEVELS = 16;
const EMPTY = 255;
const FALSE_ALARM = 1e-5;
const [YEAR_1, YEAR_10000] = [-62_135_596_800_000_000n, 253_402_300_800_000_000n];
const CODINGS = ["", "levels/1", "levels/2"];

export interface Channel {
  k: number;
  keep: number;
}

/** Each row's codes, by its time. */
export type Cells = Map<bigint, number[]>;

export const sum = (values: number[]) => values.reduce((total, value) => total + value, 0);

export const rungOf = (epsilon: number) =>
  LADDER.findIndex((rung) => Math.abs(rung - epsilon) <= 1e-9);

/** Nothing for a kind or a coding that this learner cannot decode. */
export const columnsOf = ({ kind }: Listing) =>
  kind.case === "columnListing" && CODINGS.includes(kind.value.coding) ? kind.value : undefined;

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

/** The times of so many rows, from either of their two forms. */
function readTimes(part: ColumnCells | undefined, rows: number): bigint[] {
  if (!part?.timeGaps.length) return unpack(part?.times, "INT64", [rows]);
  const { first, unit, gaps, counts } = decode(TimeGapsSchema, part.timeGaps);
  check(
    !part.times &&
      gaps.length === counts.length &&
      [unit, ...gaps, ...counts].every(Boolean) &&
      1 + sum(counts) === rows,
    "time_gaps must give one rising time for each row",
  );
  const times = [first];
  gaps.forEach((gap, run) => {
    for (let row = 0; row < counts[run]; row++) times.push(times.at(-1)! + gap * unit);
  });
  return times;
}

export function readCells(
  messages: (Chunk | MeasurementResponse)[],
  columns: number,
  { k }: Channel,
): Cells {
  const cells: Cells = new Map();
  for (const { kind } of messages) {
    const part = kind.case === "columns" ? kind.value.cells : undefined;
    const rows = part?.codes?.shape[0] ?? 0;
    const codes = unpack(part?.codes, "UINT8", [rows, columns]);
    check(
      codes.every((code) => code < k || code === EMPTY),
      "a code is past this rung's levels",
    );
    readTimes(part, rows).forEach((time, row) => {
      check(YEAR_1 <= time && time < YEAR_10000, "a time is outside the years 1 to 9999");
      check(!cells.has(time), "two rows have one time");
      cells.set(time, codes.slice(row * columns, (row + 1) * columns));
    });
  }
  return cells;
}

const merged = (values: number[], k: number, code: number) =>
  sum(values.slice((code * LEVELS) / k, ((code + 1) * LEVELS) / k));

/** The listed shares, corrected by how often each code came. */
function refitted(shares: number[], { k, keep }: Channel, codes: number[]) {
  const counts = Array.from({ length: k }, () => 0.5);
  for (const code of codes) if (code !== EMPTY) counts[code]++;
  const total = sum(counts);
  const ratios = counts.map((count, code) => {
    const [seen, listed] = [count / total, merged(shares, k, code)];
    const variance = (seen * (1 - seen)) / (total * keep ** 2);
    const raw = Math.max(seen - (1 - keep) / k, 1e-12) / keep;
    const found = Math.max(raw - (4 * variance) / raw, 0);
    const weight = variance / (variance + Math.min(listed, 0.01) ** 2);
    return weight + ((1 - weight) * found) / listed;
  });
  const scaled = shares.map((share, level) => share * ratios[Math.floor((level * k) / LEVELS)]);
  return scaled.map((share) => share / sum(scaled));
}

/** Each code's expected value, and those values' variance. `codes` are all that are held. */
export function codebook(listing: ColumnListing, column: number, at: Channel, codes?: number[]) {
  const [centres, listed] = [listing.centres, listing.shares].map((array) =>
    unpack(array, "FLOAT64", [listing.names.length, LEVELS]).slice(
      column * LEVELS,
      (column + 1) * LEVELS,
    ),
  );
  const shares = codes ? refitted(listed, at, codes) : listed;
  const weighted = shares.map((share, level) => share * centres[level]);
  const [mean, chance] = [sum(weighted), (1 - at.keep) / at.k];
  const frequencies = Array.from(
    { length: at.k },
    (_, code) => at.keep * merged(shares, at.k, code) + chance,
  );
  const values = frequencies.map(
    (frequency, code) => (at.keep * merged(weighted, at.k, code) + chance * mean) / frequency,
  );
  const variance = sum(values.map((value, code) => frequencies[code] * (value - mean) ** 2));
  return { values, variance };
}

/** A delivery with no scope must hold what was listed. */
export function checkComplete(sold: Cells, listing: ColumnListing) {
  const { firstTime, lastTime, filled } = listing;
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
      const other = sold.get(time)?.[column] ?? EMPTY; // a scope holds no withdrawn row
      check((other === EMPTY) === (code === EMPTY), "a previewed cell did not come");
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
