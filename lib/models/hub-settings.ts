// The variables and files that Hugging Face's own tools read.

import { readFile } from "node:fs/promises";
import { homedir } from "node:os";
import { join, resolve } from "node:path";

const pathIn = (variable: string, otherwise: string): string =>
  resolve(process.env[variable]?.replace(/^~(?=$|[/\\])/, homedir) || otherwise);
const isSet = (variable: string): boolean => /^(1|on|yes|true)$/i.test(process.env[variable] ?? "");

const hubHome = (): string =>
  pathIn("HF_HOME", join(pathIn("XDG_CACHE_HOME", join(homedir(), ".cache")), "huggingface"));

export const hubCache = (): string =>
  pathIn("HF_HUB_CACHE", pathIn("HUGGINGFACE_HUB_CACHE", join(hubHome(), "hub")));

export const hubEndpoint = (): string =>
  (process.env.HF_ENDPOINT || "https://huggingface.co").replace(/\/+$/, "");

export const isHubOffline = (): boolean => isSet("HF_HUB_OFFLINE") || isSet("TRANSFORMERS_OFFLINE");

/** From a variable, or as `hf auth login` saved it. */
export async function hubToken(): Promise<string> {
  const given = (process.env.HF_TOKEN || process.env.HUGGING_FACE_HUB_TOKEN)?.trim();
  if (given || isSet("HF_HUB_DISABLE_IMPLICIT_TOKEN")) return given ?? "";
  return (await readFile(pathIn("HF_TOKEN_PATH", join(hubHome(), "token")), "utf8").catch(() => "")).trim();
}
