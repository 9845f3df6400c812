// Before any contract: measuring a seller's columns, and bargaining for the best.
import { create } from "@bufbuild/protobuf";
import { check, hex, sha256 } from "./card.js";
import { channels, codebook, columnsOf, inPreview, LADDER, readCells, rungOf, sum } from "./columns.js";
import { decode, encode } from "./envelope.js";
import { HeaderSchema } from "./gen/peer/v1/envelope_pb.js";
import * as pb from "./gen/peer/v1/market_pb.js";
import type { Link } from "./link.js";
import { feature, gain, type Rows } from "./model.js";
import { both, count, type Edges, MAX_RANGES, rise, without } from "./scopes.js";

const FEWEST_PREVIEW_ROWS = 30;
const PRICE_ROUNDS = 10;

/** What the learner wants. Money is in hundredths. */
export interface Demand {
  training: Rows;
  heldOut: Rows;
  value: number;
  budget: number;
  currency: string;
  acceptedTerms?: string;
}

export type Appraisal = ReturnType<typeof appraise>;

export function appraise(listing: pb.Listing, measurement: Uint8Array, { training }: Demand) {
  const [listed, rung] = [columnsOf(listing), rungOf(listing.previewEpsilon)];
  check(listed && rung >= 0, "the listing has no columns to preview");
  check(
    listed.step > 0n && listed.historyRows > 0n && listed.names.length > 0,
    "the listing is out of range",
  );
  const chain = channels(Number(listed.historyRows), listed.names.length);
  const response = decode(pb.MeasurementResponseSchema, measurement);
  const preview = readCells([response], listed.names.length, chain[rung]);
  check(
    [...preview.keys()].every((time) => inPreview(time, listed.step, listed.historyRows)),
    "the preview strays from its runs",
  );

  // The line is scored on rows that it was not fitted to, so a useless column gains nothing.
  const shown = training.filter(({ time }) => preview.has(time));
  const halves = [shown.slice(0, shown.length >> 1), shown.slice(shown.length >> 1)];
  const gains = listed.names.map((_, column) => {
    const x = feature(preview, column, codebook(listed, column, chain[rung]).values);
    return shown.length < FEWEST_PREVIEW_ROWS
      ? 0
      : (gain(x, halves[0], halves[1]) + gain(x, halves[1], halves[0])) / 2;
  });
  const column = gains.indexOf(Math.max(...gains));
  const kept = chain.map((channel) => codebook(listed, column, channel).variance);
  const gainAt = kept.map((variance) => Math.min(1, (gains[column] * variance) / kept[rung]) || 0);
  return { listing, measurement, listed, chain, preview, rung, column, gainAt };
}

const termsDigest = ({ terms }: pb.Listing) => (terms ? sha256(terms) : new Uint8Array());

/** The appraisal of the seller's most useful column. */
export async function survey(link: Link, demand: Demand): Promise<Appraisal | undefined> {
  const catalog = await link.call(
    "Describe",
    pb.CatalogRequestSchema,
    new Uint8Array(),
    pb.CatalogSchema,
  );
  const found = [];
  for (const listing of catalog.body.listings) {
    if (!listing.forSale || !columnsOf(listing)) continue;
    if (listing.currency !== demand.currency) {
      console.error(`skipped: a listing is priced in ${JSON.stringify(listing.currency)}`);
      continue;
    }
    const digest = hex(termsDigest(listing));
    if (digest && digest !== demand.acceptedTerms) {
      const terms = JSON.stringify(listing.terms);
      console.error(`skipped: to accept the terms ${terms}, pass --accept-terms ${digest}`);
      continue;
    }
    const query = encode(pb.QuerySchema, {
      listing: listing.name,
      kind: { case: "columns", value: {} },
      previewEpsilon: listing.previewEpsilon,
      edition: listing.edition,
      termsDigest: termsDigest(listing),
    });
    const { signed } = await link.call(
      "Measure",
      pb.QuerySchema,
      query,
      pb.MeasurementResponseSchema,
    );
    found.push(appraise(listing, signed.body, demand));
  }
  return found.sort((first, second) => second.gainAt[0] - first.gainAt[0])[0];
}

/** The times to buy, and their count: those of the learner's own file that it does not hold. */
async function wanted(link: Link, { listing, listed }: Appraisal, demand: Demand, held: Edges) {
  if (!listing.scopes)
    return { counts: [held.length ? 0 : Number(listing.rows), ...LADDER.map(() => 0)] };
  const own = [demand.training[0].time, demand.heldOut.at(-1)!.time + 1n];
  const usable = both(own, [listed.firstTime, listed.lastTime + 1n]);
  // Half of a scope's ranges are left for cutting it into a sample and the rest.
  const edges = without(usable, held).slice(0, MAX_RANGES);
  return { scope: { published: listing.rows, edges }, counts: await count(link, listing, edges) };
}

/** A contract for the highest ε that sells for under half its worth, at close to its least price. */
export async function negotiate(
  link: Link,
  appraisal: Appraisal,
  demand: Demand,
  held: Edges,
  heldRows: number,
) {
  const { listing, gainAt } = appraisal;
  const { scope, counts } = await wanted(link, appraisal, demand, held);
  const rows = sum(counts);
  if (!rows) return undefined;
  const fixed = {
    listing: listing.name,
    rows: BigInt(rows),
    scope,
    edition: listing.edition,
    currency: listing.currency,
    dueDays: listing.dueDays,
    termsDigest: termsDigest(listing),
    bonusRate: listing.minBonus,
    maxSellers: 1,
  };

  async function post(rung: number, price: number) {
    const offer = { ...fixed, epsilon: LADDER[rung], price: BigInt(price) };
    const answer = await link.call(
      "Offer",
      pb.PriceOfferSchema,
      encode(pb.PriceOfferSchema, offer),
      pb.OfferAnswerSchema,
    );
    console.error(
      `${(price / 100).toFixed(2)} at ε = ${offer.epsilon.toFixed(2)}: ${answer.body.accepted ? "accepted" : "declined"}`,
    );
    const offerId = decode(HeaderSchema, answer.request.header).requestId;
    return answer.body.accepted ? create(pb.ContractSchema, { offerId, offer }) : undefined;
  }

  for (let rung = LADDER.length - 1; rung >= 0; rung--) {
    const newShare = rise(counts, LADDER[rung]) / ((rows + heldRows) * LADDER[rung]);
    let [declined, accepted] = [
      -1,
      Math.floor(Math.min(demand.budget, (demand.value * gainAt[rung] * newShare) / 2)),
    ];
    let contract = accepted > 0 || !newShare ? await post(rung, accepted) : undefined;
    if (!contract) continue;
    for (let round = 0; round < PRICE_ROUNDS && accepted - declined > 1; round++) {
      const price = Math.floor((declined + accepted) / 2);
      const cheaper = await post(rung, price);
      if (cheaper) [contract, accepted] = [cheaper, price];
      else declined = price;
    }
    return contract;
  }
}
