import { setTimeout as sleep } from "node:timers/promises";
import type { Dispatcher, Response } from "undici";
import { z } from "zod";
import { LlamaloopError, messageOf } from "../errors.js";
import { hubEndpoint, hubToken, isHubOffline } from "./hub-settings.js";

export interface HubFile {
  path: string;
  size: number;
  /** SHA-256 of a large file, or git's SHA-1 of a small one. It also names the cached blob. */
  digest: string;
  url: string;
}

export interface HubListing {
  repo: string;
  commit: string;
  files: HubFile[];
  /** It lists what is in the cache, not what is on the hub. */
  isCached?: boolean;
}

// These become parts of paths, so they are checked.
const hash = z.string().regex(/^([0-9a-f]{40}|[0-9a-f]{64})$/);
/** To someone without access, a gated repository lists asterisks. */
const listedHash = hash.or(z.string().regex(/^\*+$/));
const Revision = z.object({ sha: hash });
const Tree = z.array(
  z.object({
    type: z.string(),
    path: z.string().refine((path) => !/(^|[/\\])\.\.([/\\]|$)/.test(path)),
    size: z.number(),
    oid: listedHash,
    lfs: z.object({ oid: listedHash }).optional(),
  }),
);

/** The hub counts requests in windows of five minutes. */
const LONGEST_WAIT_S = 310;
const RATE_LIMIT_RETRIES = 3;
const ADVICE =
  "check the name; if the model is private or gated, ask for access and set HF_TOKEN or run `hf auth login`";

let dispatcher: Dispatcher | undefined;

/** `fetch` drops the token when a redirect leaves the hub's origin. */
async function send(
  url: string,
  signal: AbortSignal | undefined,
  headers: Record<string, string>,
): Promise<Response> {
  if (isHubOffline())
    throw new LlamaloopError("download_failed", "it is not cached, and HF_HUB_OFFLINE is set");
  const { fetch, EnvHttpProxyAgent } = await import("undici");
  dispatcher ??= new EnvHttpProxyAgent({ bodyTimeout: 60_000 });
  const token = await hubToken();
  return fetch(url, {
    dispatcher,
    signal,
    headers: { ...headers, ...(token && { authorization: `Bearer ${token}` }) },
  }).catch((cause: Error) => {
    signal?.throwIfAborted();
    const reason = messageOf(cause.cause ?? cause);
    throw new LlamaloopError("download_failed", `cannot reach ${new URL(url).host}: ${reason}`, { cause });
  });
}

function secondsToWait({ status, headers }: Response): number {
  if (status !== 429) return Number.NaN;
  return Number(/\bt=(\d+)/.exec(headers.get("ratelimit") ?? "")?.[1] ?? headers.get("retry-after") ?? 1);
}

/** A successful reply from the hub. A rate limit is waited out. */
export async function hubGet(
  url: string,
  signal?: AbortSignal,
  headers: Record<string, string> = {},
): Promise<Response> {
  for (let retries = 0; ; retries++) {
    const response = await send(url, signal, headers);
    if (response.ok) return response;
    await response.body?.cancel();
    const seconds = secondsToWait(response);
    if (seconds <= LONGEST_WAIT_S && retries < RATE_LIMIT_RETRIES) {
      await sleep(seconds * 1000, undefined, { signal });
      continue;
    }
    const problem = `the hub answered ${response.status} for ${new URL(url).pathname}`;
    throw [401, 403, 404, 451].includes(response.status)
      ? new LlamaloopError("hub_refused", `${problem}; ${ADVICE}`)
      : new LlamaloopError("download_failed", problem);
  }
}

async function readJson<T>(response: Response, shape: z.ZodType<T>): Promise<T> {
  const parsed = shape.safeParse(await response.json().catch(() => undefined));
  if (parsed.success) return parsed.data;
  throw new LlamaloopError("download_failed", `${response.url} did not answer with a model listing`);
}

export async function listRepository(repo: string, signal?: AbortSignal): Promise<HubListing> {
  const api = `${hubEndpoint()}/api/models/${repo}`;
  const { sha: commit } = await readJson(await hubGet(`${api}/revision/main`, signal), Revision);
  const files: HubFile[] = [];
  for (let query: string | undefined = "?recursive=true"; query; ) {
    const page: Response = await hubGet(`${api}/tree/${commit}${query}`, signal);
    for (const { type, path, size, oid, lfs } of await readJson(page, Tree)) {
      if ((lfs?.oid ?? oid).startsWith("*"))
        throw new LlamaloopError("hub_refused", `${repo} is gated; ${ADVICE}`);
      const url = `${hubEndpoint()}/${repo}/resolve/${commit}/${path.split("/").map(encodeURIComponent).join("/")}`;
      if (type === "file") files.push({ path, size, digest: lfs?.oid ?? oid, url });
    }
    query = /<[^>?]*(\?[^>]+)>;\s*rel="next"/.exec(page.headers.get("link") ?? "")?.[1];
  }
  return { repo, commit, files };
}
