// The arithmetic of a bonus, which the seller and any verifier repeat.
import { check, sha256 } from "./card.js";
import { decode } from "./envelope.js";
import * as pb from "./gen/peer/v1/market_pb.js";

export const MAX_MONEY = 10n ** 14n;
export const ROUNDING = 2n;

/** The bonus that a reckoning comes to. */
export function bonusOf({ offer, pledge: pledged }: pb.Contract, reckoning: pb.Reckoning) {
  const { pledge, gain, gainError, share, weight, prices, samples, elsewhere } = reckoning;
  const { value, budget } = decode(pb.PledgeSchema, pledge);
  check(offer && sha256(pledge).equals(pledged), "the reckoning reveals another pledge");
  check(
    [value, budget, prices - offer.price, samples, elsewhere].every(
      (money) => 0n <= money && money <= MAX_MONEY,
    ) &&
      [share, weight, offer.bonusRate].every((part) => 0 <= part && part <= 1) &&
      [gain, gainError].every(Number.isFinite) &&
      gain <= 1 &&
      gainError >= 0,
    "the reckoning is out of range",
  );
  if (offer.expectedSellers !== undefined) return 0n;
  const surplus = Number(value) * Math.max(gain - gainError, 0) * share - Number(samples + prices);
  const room = Math.floor(Number(budget) * Math.min(share + 1e-9, 1)) - Number(prices + elsewhere);
  const pot = Math.max(0, Math.min(Math.floor(offer.bonusRate * surplus), room));
  return BigInt(Math.floor(pot * weight));
}
