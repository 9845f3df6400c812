// One deal, in one folder. Each promise is on disk before it is sent, so a second run finishes it.
import { existsSync, readFileSync } from "node:fs";
import { join } from "node:path";
import type { MessageInitShape } from "@bufbuild/protobuf";
import { Breach, check, hex, readCard, sha256 } from "./card.js";
import type { Appraisal } from "./choose.js";
import { type Cells, checkComplete, checkSameDraw, readCells, rungOf } from "./columns.js";
import { opener, WITHHELD } from "./commitments.js";
import { bare, decode, encode } from "./envelope.js";
import { once, readJson, write, writeJson } from "./files.js";
import { Reason, type Signed } from "./gen/peer/v1/envelope_pb.js";
import * as pb from "./gen/peer/v1/market_pb.js";
import { type Delivery, keep } from "./holdings.js";
import { type Link, Refused } from "./link.js";
import { receiptOf } from "./receipt.js";
import { bonusOf } from "./reckoning.js";
import { covers } from "./scopes.js";

type Verdict = Omit<MessageInitShape<typeof pb.SettlementSchema>, "$typeName">;

/** How a sound delivery's bonus is worked out. A sample has none. */
export type Reward = (delivery: Delivery) => pb.Reckoning;

/** The seller will never accept the contract. */
export class Declined extends Error {}

/** Takes the folder's contract to its receipt. */
export async function deal(link: Link, folder: string, measured: Appraisal, reward?: Reward) {
  const path = join(folder, "receipt.json");
  if (existsSync(path)) return readJson(path) as ReturnType<typeof receiptOf>;
  const contract = readFileSync(join(folder, "contract"));
  const id = hex(sha256(contract));
  const agreement = await once(join(folder, "agreement"), () => agree(link, contract));
  const settlement = await once(join(folder, "settlement"), async () => {
    const terms = decode(pb.ContractSchema, contract);
    const verdict = await takeDelivery(link, id, terms, measured, reward, folder);
    return encode(pb.SettlementSchema, { ...verdict, deal: id });
  });
  const closing = await settle(link, settlement);
  const receipt = receiptOf({
    ...decode(pb.ReceiptSchema, agreement),
    learner: readCard(link.self.card).signed,
    seller: link.seller.signed,
    settlement: closing.request,
    countersignature: bare(closing.signed),
  });
  writeJson(path, receipt);
  return receipt;
}

const settle = (link: Link, settlement: Uint8Array) =>
  link.call("Settle", pb.SettlementSchema, settlement, pb.CountersignatureSchema);

async function agree(link: Link, contract: Uint8Array) {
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
    const isFinal = error instanceof Refused && !mayYetAgree.includes(error.reason);
    throw isFinal ? new Declined(error.message) : error;
  }
}

async function takeDelivery(
  link: Link,
  id: string,
  contract: pb.Contract,
  { listed, chain, preview, rung: shownAt }: Appraisal,
  reward: Reward | undefined,
  folder: string,
): Promise<Verdict> {
  const { scope, rows, price, epsilon } = contract.offer!;
  const rung = rungOf(epsilon);
  const open = contract.commitment
    ? opener(contract)
    : (chunk: pb.Chunk) => readCells([chunk], listed.names.length, chain[rung]);
  const dispute = (complaint: string, proof: Signed[]) => ({
    outcome: pb.Outcome.DISPUTED,
    complaint,
    proof: contract.firm ? proof.map(bare) : [],
  });
  const cells: Cells = new Map();
  let suspect: Signed | undefined;
  try {
    for (const { signed, body } of await link.fetch(id)) {
      suspect = signed;
      open(body).forEach((codes, time) => cells.set(time, codes));
    }
  } catch (error) {
    if (error instanceof Breach && (suspect || !contract.firm))
      return dispute(error.message, suspect ? [suspect] : []);
    const isOver = [...WITHHELD, Reason.WRONG_STATE];
    if (!(error instanceof Refused && isOver.includes(error.reason))) throw error;
    if (await lapses(link, id)) return { outcome: pb.Outcome.LAPSED };
    return dispute(`the delivery stopped with ${Reason[error.reason]}`, error.evidence);
  }
  keep(folder, cells);
  try {
    const inScope = (time: bigint) => !scope || covers(scope.edges, time);
    check(BigInt(cells.size) === rows, `${cells.size} rows came, not ${rows}`);
    check([...cells.keys()].every(inScope), "the delivery covers other times");
    if (!scope) checkComplete(cells, listed);
    const shown = new Map([...preview].filter(([time]) => inScope(time)));
    checkSameDraw(cells, chain[rung], shown, chain[shownAt]);
  } catch (error) {
    if (!(error instanceof Breach)) throw error;
    // Nobody else can check this complaint, so under a firm contract it costs only the bonus.
    return contract.firm
      ? { outcome: pb.Outcome.SETTLED, amount: price }
      : dispute(error.message, []);
  }
  if (!reward) return { outcome: pb.Outcome.SETTLED, amount: price };
  // It tells what the data is worth to this learner, so the seller gets only its digest.
  const reckoning = reward({ rung, cells });
  const kept = encode(pb.ReckoningSchema, reckoning);
  write(join(folder, "reckoning"), kept);
  const amount = price + bonusOf(contract, reckoning);
  return { outcome: pb.Outcome.SETTLED, amount, reckoningDigest: sha256(kept) };
}

/** A seller that has sent the whole delivery will not lapse it. */
async function lapses(link: Link, id: string) {
  try {
    await settle(link, encode(pb.SettlementSchema, { deal: id, outcome: pb.Outcome.LAPSED }));
    return true;
  } catch (error) {
    if (error instanceof Refused && error.reason === Reason.WRONG_STATE) return false;
    throw error;
  }
}
