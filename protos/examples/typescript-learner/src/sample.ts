// Cutting an accepted offer into a sample and a firm contract for the rest.
import { randomInt } from "node:crypto";
import { create, equals } from "@bufbuild/protobuf";
import { check } from "./card.js";
import { columnsOf, sum } from "./columns.js";
import { dueBlocks } from "./commitments.js";
import { bare, encode } from "./envelope.js";
import { ArraySchema } from "./gen/peer/v1/array_pb.js";
import * as pb from "./gen/peer/v1/market_pb.js";
import type { Link } from "./link.js";
import { both, count, either, rise } from "./scopes.js";

const RUNS = 64;
const ONE_IN = 4;

const rowsIn = (blocks: pb.Block[]) => sum(blocks.map(({ rows }) => Number(rows)));
const groups = <T>(items: T[], size: number) =>
  Array.from({ length: Math.ceil(items.length / size) }, (_, at) =>
    items.slice(at * size, (at + 1) * size),
  );

function isSameDraw(first: pb.Listing, second: pb.Listing | undefined) {
  const [a, b] = [columnsOf(first), second && columnsOf(second)];
  return (
    a?.historyRows === b?.historyRows &&
    a?.names.join() === b?.names.join() &&
    a?.centres &&
    b?.centres &&
    equals(ArraySchema, a.centres, b.centres)
  );
}

/** There is no sample where there is only one block, or an operator would have to approve twice. */
export async function cut(link: Link, listing: pb.Listing, whole: pb.Contract) {
  const [offerId, offer] = [whole.offerId, whole.offer!];
  if (!offer.scope || (listing.needsApproval && !listing.requireFirm)) return { rest: whole };
  const { published, edges } = offer.scope;
  const { signed, body } = await link.call(
    "Commit",
    pb.CommitmentRequestSchema,
    encode(pb.CommitmentRequestSchema, { offerId }),
    pb.CommitmentSchema,
  );
  const blocks = dueBlocks(body, edges);
  check(
    equals(pb.PriceOfferSchema, body.offer!, offer) &&
      isSameDraw(listing, body.listing) &&
      blocks.length === body.blocks.length,
    "the commitment is for another offer or draw",
  );
  const runs = groups(blocks, Math.ceil(blocks.length / RUNS));
  const drawn = groups(runs, ONE_IN).map((some) => some[randomInt(some.length)]);
  // The seller cuts the blocks, so it could otherwise hide most rows in one that is seldom drawn.
  const isLarge = (run: pb.Block[]) => rowsIn(run) * runs.length > 2 * rowsIn(blocks);
  const picked = runs.filter((run) => drawn.includes(run) || isLarge(run));

  function part(chosen: pb.Block[][], firm: boolean) {
    const ranges = chosen.map((run) => [run[0].start, run.at(-1)!.end]).reduce(either);
    const scope = create(pb.ScopeSchema, { published, edges: both(edges, ranges) });
    const terms = { ...offer, scope, rows: BigInt(rowsIn(chosen.flat())) };
    return create(pb.ContractSchema, { offerId, offer: terms, commitment: bare(signed), firm });
  }

  if (picked.length === runs.length || listing.needsApproval)
    return { rest: part(runs, listing.requireFirm) };
  const others = runs.filter((run) => !picked.includes(run));
  const [sample, rest] = [part(picked, false), part(others, true)];
  const [all, some] = await Promise.all(
    [edges, sample.offer!.scope!.edges].map((times) => count(link, listing, times)),
  );
  check(sum(all) === rowsIn(blocks) && sum(some) === rowsIn(picked.flat()), "its counts disagree");
  const share = Math.min(1, rise(some, offer.epsilon) / rise(all, offer.epsilon) || 0);
  sample.offer!.price = BigInt(Math.ceil(Number(offer.price) * share));
  rest.offer!.price = offer.price - sample.offer!.price;
  return { sample, rest };
}
