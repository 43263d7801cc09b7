import { basename, join } from "node:path";
import { LlamaloopError } from "../errors.js";
import { recordFetched } from "./catalog.js";
import { type HubFile, type HubListing, listRepository } from "./hub.js";
import { cacheFiles, listCached } from "./hub-cache.js";
import { checkImportable, importFolder, isSettingsFile, isWeightsFile } from "./import/importer.js";
import type { FetchOptions } from "./progress.js";
import { isModelFile, isProjector, preferredProjector, projectorBeside } from "./projector.js";

const PREFERRED_QUANTIZATIONS = ["Q4_K_M", "Q8_0"];
const SPLIT_SUFFIX = /-\d{5}-of-\d{5}(?=\.gguf$)/i;

/** The files of one quantisation, first part first. */
function chooseGguf({ repo }: HubListing, files: HubFile[], quantization: string | undefined): HubFile[] {
  const models = new Map<string, HubFile[]>();
  for (const file of files.toSorted((a, b) => a.path.localeCompare(b.path))) {
    // Some repositories hold a model both whole and in parts.
    const key = file.path.replace(SPLIT_SUFFIX, "\0");
    models.set(key, [...(models.get(key) ?? []), file]);
  }
  const nameOf = (key: string): string => basename(key).replace(/\0?\.gguf$/i, "");
  const shortestFirst = [...models.keys()].sort((a, b) => a.length - b.length);
  for (const wanted of quantization ? [quantization] : PREFERRED_QUANTIZATIONS) {
    const key = shortestFirst.find((key) => new RegExp(`(^|[-._])${wanted}$`, "i").test(nameOf(key)));
    if (key) return models.get(key) ?? [];
  }
  if (!quantization && models.size === 1) return [...models.values()].flat();
  const offered = [...new Set(shortestFirst.map(nameOf))].join(", ");
  const problem = quantization
    ? `has no ${quantization} file`
    : "needs a quantisation, as in owner/repo:Q5_K_M";
  throw new LlamaloopError("model_not_found", `${repo} ${problem}; it has ${offered}`);
}

/** With `mayBeStale`, what another program has cached serves when the hub does not. */
export async function fetchFromHub(
  source: string,
  [repo, quantization]: [string, string | undefined],
  options: FetchOptions,
  mayBeStale: boolean,
): Promise<string> {
  const fetchListed = (listing: HubListing): Promise<string> =>
    fetchFiles(source, listing, quantization, options);
  return listRepository(repo, options.signal).then(fetchListed, async (error) => {
    const cached = mayBeStale && error instanceof LlamaloopError ? await listCached(repo) : undefined;
    if (!cached) throw error;
    return fetchListed(cached).catch((other) =>
      Promise.reject(other?.code === "model_not_found" ? error : other),
    );
  });
}

async function fetchFiles(
  source: string,
  listing: HubListing,
  quantization: string | undefined,
  options: FetchOptions,
): Promise<string> {
  const { repo } = listing;
  const ggufs = listing.files.filter(({ path }) => isModelFile(path));
  if (ggufs.length > 0) {
    const parts = chooseGguf(listing, ggufs, quantization);
    const projector = preferredProjector(
      listing.files.map(({ path }) => path).filter(isProjector),
      parts[0]?.path ?? "",
    );
    const { folder, created, used } = await cacheFiles(
      listing,
      [...parts, ...listing.files.filter(({ path }) => path === projector)],
      options,
    );
    const path = join(folder, parts[0]?.path ?? "");
    await recordFetched(source, path, created, used);
    return path;
  }

  const weights = listing.files.filter(({ path }) => isWeightsFile(path));
  if (weights.length === 0)
    throw new LlamaloopError("model_not_found", `${repo} has no GGUF or safetensors model`);
  // The small files come first, so that a model we cannot convert is refused before gigabytes move.
  const settings = await cacheFiles(
    listing,
    listing.files.filter(({ path }) => isSettingsFile(path)),
    options,
  );
  await checkImportable(settings.folder, repo, quantization);
  const { created, used } = await cacheFiles(listing, weights, options);
  const path = await importFolder(settings.folder, basename(repo), quantization, options);
  const made = [path, await projectorBeside(path)].filter((file) => file !== undefined);
  await recordFetched(source, path, [...settings.created, ...created, ...made], [...settings.used, ...used]);
  return path;
}
