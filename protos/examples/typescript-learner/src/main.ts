// A learner that buys one column from one seller, by docs/protocol.md.
import { existsSync } from "node:fs";
import { join } from "node:path";
import { parseArgs } from "node:util";
import { buy } from "./buy.js";
import { newIdentity, readCard } from "./card.js";
import { sum } from "./columns.js";
import { readJson, writeJson } from "./files.js";
import { Link } from "./link.js";
import { readTarget } from "./model.js";

const USAGE = `usage:
  node dist/main.js init HOME --name NAME
  node dist/main.js buy HOME --seller CARD --data CSV --target NAME --value MONEY --budget MONEY [--currency CODE] [--accept-terms DIGEST]`;
const IDENTITY_VERSION = 1;

async function main() {
  const text = { type: "string" } as const;
  const options = {
    name: text,
    seller: text,
    data: text,
    target: text,
    value: text,
    budget: text,
    currency: text,
    "accept-terms": text,
  };
  const {
    positionals: [command, home],
    values: given,
  } = parseArgs({ options, allowPositionals: true });
  const [value, budget] = [given.value, given.budget].map((money) =>
    Math.floor(Number(money) * 100 + 1e-6),
  );
  const identityPath = join(home ?? "", "identity.json");
  if (command === "init" && home && given.name) {
    if (existsSync(identityPath)) throw new Error(`a peer lives in ${home} already`);
    const self = await newIdentity(given.name);
    writeJson(identityPath, { version: IDENTITY_VERSION, ...self });
    writeJson(join(home, "card.json"), self.card);
  } else if (
    command === "buy" &&
    home &&
    given.seller &&
    given.data &&
    given.target &&
    value >= 0 &&
    budget >= 0
  ) {
    const demand = {
      ...readTarget(given.data, given.target),
      value,
      budget,
      currency: given.currency ?? "",
      acceptedTerms: given["accept-terms"],
    };
    const link = new Link(readJson(identityPath), readCard(readJson(given.seller)));
    const bought = await buy(link, demand, home).finally(() => link.close());
    const receipts = bought?.receipts ?? [];
    const { outcome = "nothing bought", epsilon, complaint } = receipts.at(-1) ?? {};
    const total = (key: "price" | "amount") =>
      sum(receipts.map((receipt) => Math.round(100 * receipt[key]))) / 100;
    const paid = { price: total("price"), amount: total("amount") };
    const { gain, folder } = bought ?? {};
    const result = { outcome, epsilon, ...paid, gain, complaint, folder };
    console.log(JSON.stringify(result, null, 2));
  } else {
    throw new Error(USAGE);
  }
}

main().catch((error) => {
  console.error(`error: ${error.message}`);
  process.exitCode = 1;
});
