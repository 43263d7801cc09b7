import { execFileSync } from "node:child_process";
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { DIALECTS, REASONING_STYLES } from "../../lib/chat/dialects/catalog.js";
import { markupOf } from "../../lib/chat/dialects/dialect.js";
import { inHome } from "../../lib/home.js";
import { resolveModel } from "../../lib/models/resolve.js";

/** The markers that are single tokens in the real models' vocabularies. */
const TOKEN_MARKER =
  /<｜tool[^>]*｜>|｜DSML｜|<\|[^<>]*>|<[\w]+\|>|\[\/?[A-Z_]+\]|<\/?(tool_calls?|think|arg_\w+|seed:\w+)>|<(function|param)(?= )|<\/param>/g;

export default async function setup({ provide }) {
  const folder = mkdtempSync(join(tmpdir(), "llamaloop-test-"));
  const markup = [
    ...DIALECTS.map((dialect) => markupOf(dialect)),
    ...REASONING_STYLES.flatMap(({ open, close }) => [open, close]),
  ];
  // Only beside these two does llama.cpp know that Harmony's <|end|> does not end a reply.
  markup.push("<|return|><|call|>");
  const tiny = (architecture, markers = []) => {
    const path = join(folder, `tiny-${architecture}.gguf`);
    execFileSync("build/native/test/tiny-model", [path, architecture, ...markers]);
    return path;
  };
  provide("scratch", folder);
  provide("sharedHome", inHome());
  provide("models", {
    small: (await resolveModel("smollm2-135m")).path,
    marked: tiny("llama", new Set(markup.join("\n").match(TOKEN_MARKER))),
    slidingWindow: tiny("gemma3"),
    recurrent: tiny("mamba"),
    hybrid: tiny("lfm2"),
    projector: tiny("clip_gemma3"),
    decoderEmbedder: tiny("qwen3_embedder"),
    decoderReranker: tiny("qwen3_reranker"),
    withHead: tiny("qwen35_head"),
  });
  return () => rmSync(folder, { recursive: true });
}
