// What a seller committed to, and who is at fault when a firm contract is disputed.
import { Breach, type Card, check, hex, sha256, verifyCard } from "./card.js";
import { type Cells, channels, columnsOf, readCells, rungOf } from "./columns.js";
import { decode, verify } from "./envelope.js";
import { Reason, RefusalSchema, type Signed } from "./gen/peer/v1/envelope_pb.js";
import * as pb from "./gen/peer/v1/market_pb.js";
import { both, without } from "./scopes.js";

const MAX_BLOCKS = 2_048;
const SALT_BYTES = 16;

/** Refusals after which the rest of a delivery will never come. */
export const WITHHELD = [Reason.LISTING_CHANGED, Reason.NOT_ALLOWED, Reason.UNKNOWN_LISTING];

/** The blocks at these times. A column listing has one block for each range. */
export function dueBlocks({ blocks, offer }: pb.Commitment, edges: bigint[]) {
  check(
    offer?.scope &&
      blocks.length <= MAX_BLOCKS &&
      blocks.every((b, at) => b.rows && b.start < b.end && !(blocks[at - 1]?.end > b.start)) &&
      blocks.reduce((total, { rows }) => total + rows, 0n) === offer.rows,
    "a commitment's blocks must rise, and hold the offer's records",
  );
  const left = without(offer.scope.edges, edges);
  const due = blocks.filter(({ start, end }) => both(edges, [start, end]).length);
  check(!due.some(({ start, end }) => both(left, [start, end]).length), "a block is split");
  return due;
}

/** What reads each chunk of a contract that quotes a commitment at its own ε, as anyone can. */
export function opener(contract: pb.Contract) {
  const commitment = decode(pb.CommitmentSchema, contract.commitment!.body);
  const due = dueBlocks(commitment, contract.offer?.scope?.edges ?? []);
  const listed = commitment.listing && columnsOf(commitment.listing);
  if (!listed) throw new Error("the commitment is for a kind of listing that is not known here");
  const columns = listed.names.length;
  const channel = channels(Number(listed.historyRows), columns)[rungOf(contract.offer!.epsilon)];
  return ({ index, last, salt, block }: pb.Chunk): Cells => {
    check(
      index < due.length && last === (index === due.length - 1),
      "it delivered more blocks or fewer than it committed to",
    );
    const { start, end, rows, digest } = due[index];
    check(
      salt.length === SALT_BYTES && sha256(Buffer.concat([salt, block])).equals(digest),
      `its chunk ${index} is not the block that it committed to`,
    );
    const cells = readCells([decode(pb.ChunkSchema, block)], columns, channel);
    check(
      BigInt(cells.size) === rows && [...cells.keys()].every((time) => start <= time && time < end),
      "a block does not hold the rows that were committed for its range",
    );
    return cells;
  };
}

function breaches(run: () => unknown) {
  try {
    run();
    return false;
  } catch (error) {
    if (error instanceof Breach) return true;
    throw error;
  }
}

/** Who is at fault, in the verified receipt of a disputed firm contract for columns. */
export function judge(evidence: pb.Receipt): "seller" | "learner" {
  const [learner, seller] = [verifyCard(evidence.learner!), verifyCard(evidence.seller!)];
  const { proof } = decode(pb.SettlementSchema, evidence.settlement!.body);
  let isShown = false;
  // A proof that is itself unsound shows nothing.
  breaches(() => (isShown = showsFault(evidence.contract!, proof, learner, seller)));
  return isShown ? "seller" : "learner";
}

function showsFault(signed: Signed, proof: Signed[], learner: Card, seller: Card) {
  const [deal, contract] = [hex(sha256(signed.body)), decode(pb.ContractSchema, signed.body)];
  check(proof.length && contract.commitment, "there is no proof, or no commitment");
  verify(contract.commitment, pb.CommitmentSchema, seller, learner.file.id);
  const open = opener(contract);
  if (proof.length === 2) {
    const request = verify(proof[0], pb.DeliveryRequestSchema, learner, seller.file.id).body;
    const { header, body } = verify(proof[1], RefusalSchema, seller, learner.file.id);
    const answers = sha256(proof[0].header).equals(header.requestDigest);
    return answers && request.deal === deal && WITHHELD.includes(body.reason);
  }
  const chunk = verify(proof[0], pb.ChunkSchema, seller, learner.file.id).body;
  return chunk.deal === deal && breaches(() => open(chunk));
}
