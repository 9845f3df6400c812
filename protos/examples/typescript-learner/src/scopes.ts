// Sets of times, and how much of one is new to this learner.
import { check } from "./card.js";
import { LADDER, sum } from "./columns.js";
import { encode } from "./envelope.js";
import * as pb from "./gen/peer/v1/market_pb.js";
import type { Link } from "./link.js";

/** Ranges as start, end, start, end, and so on, strictly rising. */
export type Edges = bigint[];

export const MAX_RANGES = 256;

export const covers = (edges: Edges, key: bigint) =>
  edges.findLastIndex((edge) => edge <= key) % 2 === 0;

export const areSound = (edges: Edges) =>
  edges.length % 2 === 0 &&
  edges.length <= 2 * MAX_RANGES &&
  edges.every((edge, at) => !at || edges[at - 1] < edge);

const combining = (keeps: (a: boolean, b: boolean) => boolean) => (a: Edges, b: Edges) => {
  const kept = (key: bigint) => keeps(covers(a, key), covers(b, key));
  return [...new Set([...a, ...b])]
    .sort((first, second) => Number(first - second))
    .filter((edge) => kept(edge) !== kept(edge - 1n));
};
export const either = combining((a, b) => a || b);
export const both = combining((a, b) => a && b);
export const without = combining((a, b) => a && !b);

/** What is priced: the sum, over a count's records, of each one's rise in ε. */
export const rise = (rows: number[], epsilon: number) =>
  sum([0, ...LADDER].map((held, at) => rows[at] * Math.max(epsilon - held, 0)));

/** The records at these times, by the rung at which the seller's ledger has them paid for. */
export async function count(link: Link, listing: pb.Listing, edges: Edges) {
  const scope = { published: listing.rows, edges };
  const request = { listing: listing.name, edition: listing.edition, scope };
  const { body } = await link.call(
    "Count",
    pb.CountRequestSchema,
    encode(pb.CountRequestSchema, request),
    pb.RecordCountSchema,
  );
  const rows = body.rows.map(Number);
  check(rows.length === 1 + LADDER.length && sum(rows) <= listing.rows, "a count is out of range");
  return rows;
}
