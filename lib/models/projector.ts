import { readdir } from "node:fs/promises";
import { basename, dirname, join } from "node:path";

const QUANTIZATION = /(?<=^|[-_.])(ud-)?(i?q\d\w*|b?f(p?16|32)|mxfp4(_moe)?)(?=[-.]|$)/gi;

export const isProjector = (path: string): boolean => /mmproj.*\.gguf$/i.test(basename(path));

/** A GGUF file that is a model, or a part of one, and not its projector, its head or its importance matrix. */
export const isModelFile = (path: string): boolean =>
  /\.gguf$/i.test(path) && !/mmproj|imatrix|^mtp-/i.test(basename(path));

export const quantizationIn = (path: string): string | undefined =>
  basename(path).match(QUANTIZATION)?.at(-1);

/** What a model's files and its projector's have in common. It is empty for `mmproj-F16.gguf`. */
function stemOf(path: string): string {
  return basename(path)
    .replace(/(-\d{5}-of-\d{5})?\.gguf$/i, "")
    .replace(QUANTIZATION, "")
    .toLowerCase()
    .replace(/mmproj|\bmodel\b|[^a-z0-9]/g, "");
}

/** One in the model's own quantization, or else the smallest that loses nothing to speak of. */
export function preferredProjector(paths: string[], model: string): string | undefined {
  const rank = (path: string): number =>
    ["F32", "BF16", "F16", "Q8_0", quantizationIn(model)?.toUpperCase()].lastIndexOf(
      quantizationIn(path)?.toUpperCase() ?? "",
    );
  return paths.toSorted((a, b) => rank(b) - rank(a))[0];
}

/** One that is named after the model; or one that names no model, in a folder that holds no other. */
export async function projectorBeside(model: string): Promise<string | undefined> {
  const own = dirname(model);
  // Repositories keep a large quantization's parts in a folder of that name.
  for (const folder of stemOf(own) ? [own] : [own, dirname(own)]) {
    const names = await readdir(folder).catch(() => []);
    const isAlone = names.filter(isModelFile).every((name) => stemOf(name) === stemOf(model));
    const fits = (name: string): boolean => stemOf(name) === stemOf(model) || (isAlone && !stemOf(name));
    const found = preferredProjector(names.filter(isProjector).filter(fits), model);
    if (found) return join(folder, found);
  }
  return undefined;
}
