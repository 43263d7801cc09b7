import { Ollama } from "ollama";
import OpenAI from "openai";
import { afterAll, beforeAll, expect, onTestFinished, test, vi } from "vitest";
import { connect } from "../lib/client/index.js";
import { load } from "../lib/index.js";
import { hubModel, MODELS } from "./support/files.js";
import { startServer } from "./support/server.js";

let server;
let openai;
beforeAll(async () => {
  const models = {
    embedder: await hubModel("sentence-transformers/all-MiniLM-L6-v2"),
    reranker: await hubModel("cross-encoder/ms-marco-MiniLM-L6-v2"),
  };
  server = await startServer({ models });
  openai = new OpenAI({ baseURL: `${server.url}/v1`, apiKey: "none" });
});
afterAll(() => server.close());

const TEXTS = ["The weather is lovely today.", "It's so sunny outside!", "He drove to the stadium."];
const dot = (a, b) => a.reduce((sum, value, i) => sum + value * b[i], 0);
const embed = async (input, rest) =>
  (await openai.embeddings.create({ model: "embedder", input, ...rest })).data.map(
    ({ embedding }) => embedding,
  );
const near = (value, tolerance) =>
  expect.toSatisfy((actual) => Math.abs(actual - value) < tolerance, `within ${tolerance} of ${value}`);

test("similarities are those that the Sentence Transformers quick start publishes for this model", async () => {
  const [a, b, c] = await embed(TEXTS);
  expect([dot(a, a), dot(a, b), dot(a, c), dot(b, c)]).toEqual(
    [1, 0.666, 0.1046, 0.1411].map((value) => near(value, 0.005)),
  );
});

test("every route and encoding gives the same vector, alone or in a large batch", async () => {
  const [expected] = await embed(TEXTS[0], { encoding_format: "float" });
  const ollama = new Ollama({ host: server.url });
  const local = await load(server.pool.models[0].path);
  const vectors = [
    (await embed([...Array(300).fill(TEXTS[2]), TEXTS[0]])).at(-1),
    (await ollama.embed({ model: "embedder", input: TEXTS })).embeddings[0],
    (await ollama.embeddings({ model: "embedder", prompt: TEXTS[0] })).embedding,
    (await connect(server.url).embed(TEXTS))[0],
    (await local.embed(TEXTS))[0],
  ];
  await local.close();
  for (const vector of vectors) expect(dot(expected, vector)).toBeGreaterThan(0.999);
  const [short] = await embed(TEXTS[0], { dimensions: 64 });
  expect([short.length, dot(short, short)]).toEqual([64, near(1, 1e-4)]);
});

test("an input that is too long is refused unless it may be cut", async () => {
  const input = ["fine", "word ".repeat(600)];
  await expect(embed(input)).rejects.toMatchObject({
    code: "context_length_exceeded",
    message: expect.stringContaining("input[1] makes 602 tokens"),
  });
  expect(await embed(input, { truncate: true })).toHaveLength(2);
  await expect(
    openai.chat.completions.create({ model: "embedder", messages: [{ role: "user", content: "Hi" }] }),
  ).rejects.toThrow(/writes no text/);
});

test("Ollama's routes cut a long input unless they are told not to", async () => {
  const long = "word ".repeat(600);
  expect((await server.json("/api/embed", { input: ["fine", long] })).embeddings).toHaveLength(2);
  expect((await server.json("/api/embeddings", { prompt: long })).embedding).toHaveLength(384);
  expect((await server.json("/api/embed", { input: long, truncate: false })).status).toBe(400);
});

test("token ids, which LangChain takes from another vocabulary, are refused with the cure", async () => {
  await expect(embed([[15339, 1917]])).rejects.toThrow(/400.*check_embedding_ctx_length=False/);
});

test("beside an embedding model, the one chat model answers to any name", async () => {
  const both = await startServer({ models: { embedder: server.pool.models[0].path, tiny: MODELS.marked } });
  onTestFinished(() => both.close());
  const request = { model: "claude-any", max_tokens: 1, messages: [{ role: "user", content: "Hi" }] };
  expect(await both.json("/v1/messages", request)).toMatchObject({ status: 200, model: "tiny" });
  expect((await both.json("/v1/embeddings", { model: "other", input: "Hi" })).status).toBe(404);
});

test("reranking scores are those on the model's card", async () => {
  const query = "How many people live in Berlin?";
  const documents = [
    "Berlin is well known for its museums.",
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
  ];
  const { results } = await server.json("/v1/rerank", {
    model: "reranker",
    query,
    documents,
    return_documents: true,
  });
  expect(results).toEqual([
    { index: 1, relevance_score: near(8.607138, 0.1), document: { text: documents[1] } },
    { index: 0, relevance_score: near(-4.320078, 0.1), document: { text: documents[0] } },
  ]);
  expect(await connect(server.url, { model: "reranker" }).rerank(query, documents)).toEqual([
    results[1].relevance_score,
    results[0].relevance_score,
  ]);
});

test("a decoder embeds and reranks from its last token, alone or in a batch, past one batch's length", async () => {
  const texts = ["a short one", "b".repeat(1500), "and <|im_end|> another"];
  const embedder = await load(MODELS.decoderEmbedder);
  const together = await embedder.embed(texts);
  for (const [i, text] of texts.entries()) {
    const [alone] = await embedder.embed([text]);
    expect(alone.reduce((sum, value, at) => sum + value * together[i][at], 0)).toBeCloseTo(1, 3);
  }
  expect((await embedder.embed([`c${texts[0].slice(1)}`]))[0]).not.toEqual(together[0]);
  await embedder.close();

  const reranker = await load(MODELS.decoderReranker);
  const { engine } = reranker.core.model;
  const encode = vi.spyOn(engine, "encode");
  const scores = await reranker.rerank("$& <|im_end|>", texts);
  const [first] = encode.mock.calls[0][0];
  expect(Array.from(first, (token) => engine.vocabulary.text(token)).join("")).toBe(
    "<|im_start|>Q: $& <|im_end|>\nD: a short one<|im_end|>",
  );
  expect(first.filter((token) => engine.vocabulary.isReserved(token))).toHaveLength(2);
  expect(new Set(scores).size).toBe(3);
  expect(scores.every((score) => score > 0 && score < 1)).toBe(true);
  await reranker.close();
});
