// The learner's own data, and a straight line from one bought column to its target.
import { readFileSync } from "node:fs";
import { parse } from "csv-parse/sync";
import { type Cells, sum } from "./columns.js";

const HOLDOUT = 0.3;
const ZONED_TIME = /^\d{4}-\d\d-\d\d[T ]\d\d:\d\d.*(Z|[+-]\d\d:\d\d)$/;

export type Rows = { time: bigint; y: number }[];

/** A decoded cell, or undefined where the seller has none. */
export type Feature = (time: bigint) => number | undefined;

export function readTarget(path: string, target: string) {
  const records = parse<Record<string, string>>(readFileSync(path), {
    columns: true,
    bom: true,
    trim: true,
    skip_empty_lines: true,
  });
  const rows: Rows = records
    .filter((record) => record[target] !== "")
    .map((record) => {
      const [milliseconds, y] = [Date.parse(record.time), Number(record[target])];
      if (!ZONED_TIME.test(record.time) || !Number.isFinite(milliseconds + y)) {
        throw new Error(
          `${path} needs a time in RFC 3339 and a number for ${target}, in ${JSON.stringify(record)}`,
        );
      }
      return { time: BigInt(milliseconds) * 1000n, y };
    })
    .sort((first, second) => Number(first.time - second.time));
  const split = Math.floor(rows.length * (1 - HOLDOUT));
  return { training: rows.slice(0, split), heldOut: rows.slice(split) };
}

export const feature =
  (cells: Cells, column: number, values: number[]): Feature =>
  (time) =>
    values[cells.get(time)?.[column] ?? -1];

/** The share of the squared error on `scored` that a line fitted on `training` removes. */
export function gain(x: Feature, training: Rows, scored: Rows): number {
  const mean = (values: number[]) => sum(values) / values.length;
  const known = training.filter(({ time }) => x(time) !== undefined);
  const [meanX, meanY] = [
    mean(known.map(({ time }) => x(time)!)),
    mean(training.map(({ y }) => y)),
  ];
  const centred = (time: bigint) => (x(time) ?? meanX) - meanX;
  const slope =
    sum(known.map(({ time, y }) => centred(time) * (y - meanY))) /
    sum(known.map(({ time }) => centred(time) ** 2));
  const loss = (weight: number) =>
    sum(scored.map(({ time, y }) => (y - meanY - weight * centred(time)) ** 2));
  const removed = 1 - loss(slope) / loss(0);
  return Number.isFinite(removed) ? removed : 0;
}
