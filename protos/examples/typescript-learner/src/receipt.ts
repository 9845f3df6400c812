// A whole deal in one file.
import { toBinary } from "@bufbuild/protobuf";
import { base64, check, hex, sha256, verifyCard } from "./card.js";
import { verify } from "./envelope.js";
import * as pb from "./gen/peer/v1/market_pb.js";
import { bonusOf, MAX_MONEY, ROUNDING } from "./reckoning.js";
import { areSound } from "./scopes.js";

const MAX_PROOF = 3;

/** Verifies the evidence, and returns the content of its file. */
export function receiptOf(evidence: pb.Receipt) {
  const { contract, acceptance, settlement, countersignature } = evidence;
  check(
    evidence.learner && evidence.seller && contract && acceptance && settlement,
    "a part is missing",
  );
  const [learner, seller] = [verifyCard(evidence.learner), verifyCard(evidence.seller)];
  const terms = verify(contract, pb.ContractSchema, learner, seller.file.id).body;
  const { offer, firm, floor } = terms;
  const accepted = verify(acceptance, pb.AcceptanceSchema, seller, learner.file.id).body;
  const stated = verify(settlement, pb.SettlementSchema, learner, seller.file.id);
  const deal = hex(sha256(contract.body));
  check(
    offer && accepted.deal === deal && stated.body.deal === deal,
    "the messages are of different deals",
  );
  const { outcome, amount, shapley, complaint, ticks, counted, proof, reckoning } = stated.body;
  const isFirmDispute = firm && outcome === pb.Outcome.DISPUTED;
  const closing =
    countersignature &&
    verify(countersignature, pb.CountersignatureSchema, seller, learner.file.id);
  check(
    closing ? sha256(settlement.body).equals(closing.body.settlementDigest) : isFirmDispute,
    "this settlement was not countersigned",
  );
  check(proof.length <= (isFirmDispute ? MAX_PROOF : 0), "the settlement has too much proof");
  check(
    ticks <= (offer.live ? offer.rows : 0n) && areSound(counted) && (ticks || !counted.length),
    "the settlement miscounts its ticks",
  );
  let price = offer.live ? (offer.price * ticks + offer.rows - 1n) / offer.rows : offer.price;
  if (ticks && price < floor) price = floor;
  check(
    !reckoning || (amount >= price && amount + ROUNDING >= price + bonusOf(terms, reckoning)),
    "the amount is short of its reckoning",
  );
  const { sentAt } = (closing ?? stated).header;
  const unpaid = [pb.Outcome.DISPUTED, pb.Outcome.LAPSED].includes(outcome) && amount === 0n;
  check(
    unpaid || (outcome === pb.Outcome.SETTLED && price <= amount && amount <= MAX_MONEY),
    "the amount breaks the contract",
  );
  check(
    Number.isFinite(shapley) && [...complaint].length <= 2_000,
    "the settlement is out of range",
  );
  return {
    format: "peermarket receipt 1",
    deal,
    learner: learner.file.name,
    learner_id: learner.file.id,
    seller: seller.file.name,
    seller_id: seller.file.id,
    listing: offer.listing,
    rows: Number(offer.rows),
    epsilon: offer.epsilon,
    price: Number(offer.price) / 100,
    terms_digest: hex(offer.termsDigest),
    outcome: pb.Outcome[outcome].toLowerCase(),
    amount: Number(amount) / 100,
    shapley,
    complaint,
    signed_at: new Date(Number(sentAt / 1000n)).toISOString().replace(/\.\d+/, ""),
    signed: base64(toBinary(pb.ReceiptSchema, evidence)),
  };
}
