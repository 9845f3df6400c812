// Files that outlive a crash.
import * as fs from "node:fs";
import { dirname } from "node:path";

export const readJson = (path: string) => JSON.parse(fs.readFileSync(path, "utf8"));
export const writeJson = (path: string, value: unknown) =>
  write(path, `${JSON.stringify(value, null, 2)}\n`);

export function write(path: string, content: Uint8Array | string) {
  fs.mkdirSync(dirname(path), { recursive: true, mode: 0o700 });
  fs.writeFileSync(`${path}.partial`, content, { mode: 0o600, flush: true });
  fs.renameSync(`${path}.partial`, path);
  const folder = fs.openSync(dirname(path), "r");
  fs.fsyncSync(folder);
  fs.closeSync(folder);
}

/** The bytes that an earlier run stored here, or else new ones, stored before they are used. */
export async function once(path: string, make: () => Promise<Uint8Array>): Promise<Uint8Array> {
  if (!fs.existsSync(path)) write(path, await make());
  return fs.readFileSync(path);
}
