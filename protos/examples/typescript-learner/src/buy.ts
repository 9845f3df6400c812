// One purchase: a sample, and then the rest. A second run finishes one that was cut short.
import { randomBytes } from "node:crypto";
import { existsSync, readFileSync, renameSync, rmSync } from "node:fs";
import { join } from "node:path";
import { create, toBinary } from "@bufbuild/protobuf";
import { hex, sha256 } from "./card.js";
import { appraise, type Demand, negotiate, survey } from "./choose.js";
import { sum } from "./columns.js";
import { Declined, deal, type Reward } from "./deal.js";
import { decode, encode } from "./envelope.js";
import { write } from "./files.js";
import * as pb from "./gen/peer/v1/market_pb.js";
import { type Delivery, decoded, holdings, paidIn } from "./holdings.js";
import type { Link } from "./link.js";
import { gain } from "./model.js";
import { cut } from "./sample.js";

/** Returns the purchase's folder, receipts and gain, or nothing if no purchase pays. */
export async function buy(link: Link, demand: Demand, home: string) {
  const open = join(home, "open", link.seller.file.id);
  const sample = join(open, "sample");
  if (!existsSync(join(open, "contract")) && !(await plan(link, demand, home, open))) return;
  const read = (name: string) => readFileSync(join(open, name));
  const measured = appraise(decode(pb.ListingSchema, read("listing")), read("measurement"), demand);
  const folder = join(home, `deal-${hex(sha256(read("contract"))).slice(0, 12)}`);
  const earlier = holdings(home, link.seller.file.id, measured.listing.name).deliveries;
  const priceIn = (name: string) => decode(pb.ContractSchema, read(name)).offer!.price;

  // Only the new rows' share of the gain is paid for.
  const reward: Reward = (delivery) => {
    const added = [...paidIn(sample), delivery];
    const values = decoded(measured.listed, measured.column, [...earlier, ...added]);
    const samples = existsSync(sample) ? priceIn(join("sample", "contract")) : 0n;
    return create(pb.ReckoningSchema, {
      pledge: read("pledge"),
      gain: gain((time) => values.get(time), demand.training, demand.heldOut),
      share: Math.min(1, rowsIn(added) / values.size),
      weight: 1,
      prices: priceIn("contract"),
      samples,
      elsewhere: samples,
    });
  };

  const receipts = [];
  try {
    if (existsSync(sample)) receipts.push(await deal(link, sample, measured));
    if (receipts.every(({ outcome }) => outcome === "settled"))
      receipts.push(await deal(link, open, measured, reward));
  } catch (error) {
    if (error instanceof Declined && receipts.length) renameSync(open, folder);
    else if (error instanceof Declined) rmSync(open, { recursive: true });
    throw error;
  }
  const all = [...earlier, ...paidIn(sample), ...paidIn(open)];
  const lines = [...decoded(measured.listed, measured.column, all)]
    .sort(([first], [second]) => Number(first - second))
    .map(([time, value]) => `${new Date(Number(time / 1000n)).toISOString()},${value ?? ""}\n`);
  write(join(open, "bought.csv"), `time,value\n${lines.join("")}`);
  const isReckoned = existsSync(join(open, "reckoning"));
  const gained = isReckoned ? decode(pb.ReckoningSchema, read("reckoning")).gain : undefined;
  renameSync(open, folder);
  return { folder, receipts, gain: gained };
}

/** Stores the contracts, the main one last. Returns false if there are none. */
async function plan(link: Link, demand: Demand, home: string, open: string) {
  const best = await survey(link, demand);
  if (!best) return false;
  const held = holdings(home, link.seller.file.id, best.listing.name);
  const whole = await negotiate(link, best, demand, held.edges, rowsIn(held.deliveries));
  if (!whole) return false;
  const { sample, rest } = await cut(link, best.listing, whole);
  const signable = (contract: pb.Contract) =>
    toBinary(pb.ContractSchema, { ...contract, nonce: randomBytes(32) });
  const [value, budget] = [demand.value, demand.budget].map(BigInt);
  const pledge = encode(pb.PledgeSchema, { salt: randomBytes(16), value, budget });
  rest.pledge = sha256(pledge);
  rmSync(open, { recursive: true, force: true });
  write(join(open, "pledge"), pledge);
  write(join(open, "listing"), toBinary(pb.ListingSchema, best.listing));
  write(join(open, "measurement"), best.measurement);
  if (sample) write(join(open, "sample", "contract"), signable(sample));
  write(join(open, "contract"), signable(rest));
  return true;
}

const rowsIn = (deliveries: Delivery[]) => sum(deliveries.map(({ cells }) => cells.size));
