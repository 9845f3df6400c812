// One purchase. Each promise is on disk before it is sent, so a second run finishes a cut one.
import { existsSync, readFileSync, renameSync, rmSync } from "node:fs";
import { join } from "node:path";
import { create, toBinary } from "@bufbuild/protobuf";
import { Breach, check, hex, readCard, sha256 } from "./card.js";
import { type Appraisal, appraise, type Demand, negotiate, rungOf, survey } from "./choose.js";
import { checkComplete, checkSameDraw, codebook, readCells } from "./columns.js";
import { decode, encode } from "./envelope.js";
import { once, write, writeJson } from "./files.js";
import { Reason, type Signed, SignedSchema } from "./gen/peer/v1/envelope_pb.js";
import * as pb from "./gen/peer/v1/market_pb.js";
import { type Link, Refused } from "./link.js";
import { feature, gain } from "./model.js";
import { receiptOf } from "./receipt.js";

/** Returns the deal's folder and receipt, or nothing if no purchase pays. */
export async function buy(link: Link, demand: Demand, home: string) {
  const open = join(home, "open", link.seller.file.id);
  if (!existsSync(join(open, "contract"))) {
    const best = await survey(link, demand);
    const contract = best && (await negotiate(link, best, demand));
    if (!contract) return undefined;
    write(join(open, "listing"), toBinary(pb.ListingSchema, best.listing));
    write(join(open, "measurement"), best.measurement);
    write(join(open, "contract"), contract);
  }
  const contract = readFileSync(join(open, "contract"));
  const deal = hex(sha256(contract));
  const agreement = await once(join(open, "agreement"), () => agree(link, contract, open));
  const settlement = await once(join(open, "settlement"), async () => {
    const listing = decode(pb.ListingSchema, readFileSync(join(open, "listing")));
    const offer = decode(pb.ContractSchema, contract).offer!;
    const measured = appraise(listing, readFileSync(join(open, "measurement")), demand);
    const verdict = await takeDelivery(link, deal, offer, measured, demand, open);
    return encode(pb.SettlementSchema, { deal, ...verdict });
  });
  const closing = await link.call(
    "Settle",
    pb.SettlementSchema,
    settlement,
    pb.CountersignatureSchema,
  );
  const receipt = receiptOf({
    ...decode(pb.ReceiptSchema, agreement),
    learner: readCard(link.self.card).signed,
    seller: link.seller.signed,
    settlement: closing.request,
    countersignature: bare(closing.signed),
  });
  writeJson(join(open, "receipt.json"), receipt);
  const folder = join(home, `deal-${deal.slice(0, 12)}`);
  renameSync(open, folder);
  return { folder, receipt };
}

/** A receipt's envelopes hold no unknown fields. */
const bare = ({ header, body, signature }: Signed) =>
  create(SignedSchema, { header, body, signature });

async function agree(link: Link, contract: Uint8Array, open: string) {
  try {
    const { request, signed, body } = await link.call(
      "Agree",
      pb.ContractSchema,
      contract,
      pb.AcceptanceSchema,
    );
    check(body.deal === hex(sha256(contract)), "the seller accepted another contract");
    return encode(pb.ReceiptSchema, { contract: request, acceptance: bare(signed) });
  } catch (error) {
    const mayYetAgree = [
      Reason.AWAITING_APPROVAL,
      Reason.BUSY,
      Reason.INTERNAL,
      Reason.STALE,
      Reason.UNTRUSTED,
    ];
    if (error instanceof Refused && !mayYetAgree.includes(error.reason))
      rmSync(open, { recursive: true });
    throw error;
  }
}

async function takeDelivery(
  link: Link,
  deal: string,
  offer: pb.PriceOffer,
  measured: Appraisal,
  demand: Demand,
  open: string,
) {
  const { listed, chain, column } = measured;
  const channel = chain[rungOf(offer.epsilon)];
  try {
    const parts = (await link.fetch(deal)).map(({ kind }) =>
      kind.case === "columns" ? kind.value.cells : undefined,
    );
    const sold = readCells(parts, listed.names.length, channel);
    checkComplete(sold, listed, offer.rows);
    checkSameDraw(sold, channel, measured.preview, chain[measured.rung]);
    const x = feature(sold, column, codebook(listed, column, channel).values);
    const lines = [...sold.keys()].map(
      (time) => `${new Date(Number(time / 1000n)).toISOString()},${x(time) ?? ""}\n`,
    );
    write(join(open, "bought.csv"), `time,offset_from_mean\n${lines.join("")}`);
    // A lone seller's Shapley value is the whole gain.
    const [shapley, price] = [gain(x, demand.training, demand.heldOut), Number(offer.price)];
    const bonus = Math.min(
      demand.budget - price,
      offer.bonusRate * (demand.value * shapley - price),
    );
    return {
      outcome: pb.Outcome.SETTLED,
      amount: offer.price + BigInt(Math.floor(Math.max(0, bonus))),
      shapley,
    };
  } catch (error) {
    if (error instanceof Breach) return { outcome: pb.Outcome.DISPUTED, complaint: error.message };
    const withdrawn = [
      Reason.LISTING_CHANGED,
      Reason.NOT_ALLOWED,
      Reason.UNKNOWN_LISTING,
      Reason.WRONG_STATE,
    ];
    if (!(error instanceof Refused && withdrawn.includes(error.reason))) throw error;
    return lapseOrDispute(link, deal, error);
  }
}

/** A seller that began a delivery will not lapse it. */
async function lapseOrDispute(link: Link, deal: string, refusal: Refused) {
  const lapse = { outcome: pb.Outcome.LAPSED };
  try {
    await link.call(
      "Settle",
      pb.SettlementSchema,
      encode(pb.SettlementSchema, { deal, ...lapse }),
      pb.CountersignatureSchema,
    );
    return lapse;
  } catch (error) {
    if (!(error instanceof Refused && error.reason === Reason.WRONG_STATE)) throw error;
    return {
      outcome: pb.Outcome.DISPUTED,
      complaint: `the delivery stopped with ${Reason[refusal.reason]}`,
    };
  }
}
