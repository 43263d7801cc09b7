// Models that other programs have put on the machine.

import { createHash } from "node:crypto";
import { mkdirSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { Ollama } from "ollama";
import { expect, onTestFinished, test, vi } from "vitest";
import { addModels } from "../lib/cli/serve.js";
import { load } from "../lib/model.js";
import { importFolder } from "../lib/models/import/importer.js";
import { MODELS, scratchFile, scratchFolder } from "./support/files.js";
import { COMMIT, startHub } from "./support/hub.js";
import { user } from "./support/requests.js";
import { cli, startServer } from "./support/server.js";
import { randomDecoder, saveDecoder } from "./support/transformer.js";

function put(path, content) {
  mkdirSync(dirname(path), { recursive: true });
  writeFileSync(path, content);
}

function ollamaStore(models) {
  const store = scratchFolder();
  for (const [manifest, parts] of Object.entries(models)) {
    const layers = Object.entries(parts).map(([kind, content]) => {
      const hash = createHash("sha256").update(content).digest("hex");
      put(join(store, "blobs", `sha256-${hash}`), content);
      return { mediaType: `application/vnd.ollama.image.${kind}`, digest: `sha256:${hash}` };
    });
    put(join(store, "manifests", manifest), JSON.stringify({ schemaVersion: 2, layers }));
  }
  vi.stubEnv("OLLAMA_MODELS", store).stubEnv("LLAMALOOP_HOME", scratchFolder());
  onTestFinished(() => vi.unstubAllEnvs());
  return store;
}

const GGUF = readFileSync(MODELS.slidingWindow);

test("Ollama's models are listed and served by their names, with their projector, system text and parameters", async () => {
  const params = JSON.stringify({
    temperature: 0.25,
    top_k: 7,
    num_predict: 3,
    num_ctx: 1024,
    stop: ["END"],
  });
  const store = ollamaStore({
    "ollama.com/library/seer/latest": {
      model: GGUF,
      projector: readFileSync(MODELS.projector),
      system: "You are Seer.",
      params,
    },
    "ollama.com/team/plain/1b": { model: GGUF },
    "ollama.com/library/odd/latest": { model: "not a model" },
    "ollama.com/library/cloud/latest": {},
  });
  const files = () => readdirSync(store, { recursive: true });
  const before = files();
  const { stdout } = await cli(["ls"]).exited;
  expect(stdout).toMatch(/^seer:latest .*^team\/plain:1b /ms);
  expect(stdout).not.toContain("cloud");

  const server = await startServer({ models: {}, context: undefined });
  onTestFinished(() => server.close());
  await addModels(server.pool, { model: ["seer"], all: true });
  const ollama = new Ollama({ host: server.url });
  expect((await ollama.list()).models.map(({ name }) => name)).toEqual(["seer:latest", "team/plain:1b"]);
  expect(await ollama.show({ model: "seer" })).toMatchObject({
    parameters: "num_ctx 1024",
    capabilities: expect.arrayContaining(["vision"]),
  });

  const { loaded } = server.pool.find("seer");
  const generate = vi.spyOn(loaded.engine, "generate");
  await ollama.chat({ model: "seer", messages: [user("Hello.")], options: { top_k: 9 } });
  expect(generate.mock.calls[0][0]).toMatchObject({ maxTokens: 3, sampling: { temperature: 0.25, topK: 9 } });
  expect((await loaded.explain({ messages: [user("Hello.")] })).prompt).toContain("You are Seer.");
  const own = [{ role: "system", content: "You are mine." }, user("Hello.")];
  expect((await loaded.explain({ messages: own })).prompt).not.toContain("Seer");
  expect(files()).toEqual(before);
});

test("a model with only a Go template says so", async () => {
  const bare = await importFolder(saveDecoder(randomDecoder("LlamaForCausalLM"), scratchFolder()), "bare");
  ollamaStore({ "ollama.com/library/old/latest": { model: readFileSync(bare), template: "{{ .Prompt }}" } });
  const { status, stderr } = await cli(["run", "-m", "old", "Hello."]).exited;
  expect([status, stderr]).toEqual([
    1,
    expect.stringMatching(/Go templates are not run; give one with --chat-template/),
  ]);
});

test("an architecture that is not known says what to use instead", async () => {
  const foreign = Buffer.from(GGUF.toString("latin1").replaceAll("gemma3", "lemur3"), "latin1");
  await expect(load(scratchFile("lemur.gguf", foreign))).rejects.toThrow(
    /'lemur3'; .* a profile from `llamaloop ls`/,
  );
});

test("ls shows another program's GGUF files in the hub's cache, under names that load them", async () => {
  const hub = await startHub({});
  const root = join(hub.cache, "models--acme--seer-GGUF");
  put(join(root, "refs/main"), COMMIT);
  put(join(root, "snapshots", COMMIT, "seer-UD-Q4_K_XL.gguf"), GGUF);
  put(join(root, "snapshots", COMMIT, "mmproj-F16.gguf"), readFileSync(MODELS.projector));
  const { stdout } = await cli(["ls"]).exited;
  expect(stdout.match(/^acme\S+/gm)).toEqual(["acme/seer-GGUF:UD-Q4_K_XL"]);
  const model = await load("acme/seer-GGUF:UD-Q4_K_XL", { context: 256 });
  await model.close();
  expect(model.info.capabilities).toContain("vision");
});

test("a profile comes with one projector and its maker's sampling, and doctor says which fit", async () => {
  const projector = readFileSync(MODELS.projector);
  const hub = await startHub({
    "unsloth/gemma-4-12b-it-GGUF": {
      "gemma-4-12b-it-Q4_K_M.gguf": GGUF,
      "MTP/mtp-g-Q4_K_M.gguf": "head",
      "mmproj-F32.gguf": "wide",
      "mmproj-F16.gguf": projector,
    },
  });
  const model = await load("gemma4-12b", { context: 256 });
  const generate = vi.spyOn(model.core.model.engine, "generate");
  await model.chat({ prompt: "Hello.", maxTokens: 1 }).result;
  await model.close();
  expect(hub.requests.filter(({ url }) => url.includes("/resolve/"))).toHaveLength(2);
  expect(model.info.capabilities).toContain("vision");
  expect(generate.mock.calls[0][0].sampling).toMatchObject({ temperature: 1, topK: 64 });
  expect((await cli(["doctor"]).exited).stdout).toMatch(/^Fits .*smollm2-135m/m);
});
