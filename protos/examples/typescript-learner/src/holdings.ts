// What this learner's settled deals gave it. It never buys those times again.
import { existsSync, readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { type Cells, channels, codebook, columnsOf, rungOf } from "./columns.js";
import { decode } from "./envelope.js";
import { readJson, writeJson } from "./files.js";
import type { ColumnListing } from "./gen/peer/v1/columns_pb.js";
import * as pb from "./gen/peer/v1/market_pb.js";
import { type Edges, either } from "./scopes.js";

export interface Delivery {
  rung: number;
  cells: Cells;
}

export const keep = (folder: string, cells: Cells) =>
  writeJson(join(folder, "cells.json"), Object.fromEntries(cells));

/** The delivery of the deal in a folder, if it was paid for. */
export function paidIn(folder: string): Delivery[] {
  const [receipt, cells] = ["receipt.json", "cells.json"].map((name) => join(folder, name));
  if (![receipt, cells].every(existsSync) || readJson(receipt).outcome !== "settled") return [];
  const rows = Object.entries<number[]>(readJson(cells));
  const rung = rungOf(readJson(receipt).epsilon);
  return [{ rung, cells: new Map(rows.map(([time, codes]) => [BigInt(time), codes])) }];
}

export function holdings(home: string, seller: string, listing: string) {
  const held = { edges: [] as Edges, deliveries: [] as Delivery[] };
  for (const name of readdirSync(home).filter((name) => name.startsWith("deal-"))) {
    const purchase = join(home, name);
    for (const folder of [purchase, join(purchase, "sample")]) {
      const path = join(folder, "receipt.json");
      const receipt = existsSync(path) ? readJson(path) : {};
      const isSame = receipt.seller_id === seller && receipt.listing === listing;
      if (!isSame || receipt.outcome !== "settled") continue;
      const { offer } = decode(pb.ContractSchema, readFileSync(join(folder, "contract")));
      const listed = columnsOf(decode(pb.ListingSchema, readFileSync(join(purchase, "listing"))))!;
      const times = offer!.scope?.edges ?? [listed.firstTime, listed.lastTime + 1n];
      held.edges = either(held.edges, times);
      held.deliveries.push(...paidIn(folder));
    }
  }
  return held;
}

/** One column's values, in its own unit. The shares are refitted to all the codes of each rung. */
export function decoded(listed: ColumnListing, column: number, deliveries: Delivery[]) {
  const found = new Map<bigint, number | undefined>();
  channels(Number(listed.historyRows), listed.names.length).forEach((channel, rung) => {
    const rows = deliveries.flatMap((each) => (each.rung === rung ? [...each.cells] : []));
    const codes = rows.map(([, row]) => row[column]);
    const { values } = codebook(listed, column, channel, codes);
    rows.forEach(([time], row) => found.set(time, values[codes[row]]));
  });
  return found;
}
