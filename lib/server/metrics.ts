import { Counter, collectDefaultMetrics, exponentialBuckets, Gauge, Histogram, Registry } from "prom-client";
import type { Done } from "../chat/types.js";
import type { EngineLoad } from "../engine/addon.js";
import type { ModelPool, ServedModel } from "../models/pool.js";

/** Labels take only names that the operator chose or that are fixed here, never a client's text. */
export class Metrics {
  readonly registry = new Registry();
  readonly requests = this.#counter("requests", "Requests that ended.", ["protocol", "model", "outcome"]);
  readonly toolCalls = this.#counter("tool_calls", "Complete tool calls.");
  readonly firstToken = this.#histogram("time_to_first_token", "From arrival to the first output.", 0.005);
  readonly betweenTokens = this.#histogram("time_between_tokens", "Between two pieces of output.", 0.0005);
  readonly duration = this.#histogram("request_duration", "From arrival to the end.", 0.02);
  readonly #queue = this.#histogram("queue", "Waiting for room in the engine.", 0.005);
  readonly #totals: [Counter, (done: Done) => number][] = [
    [
      this.#counter("prompt_tokens", "Prompt tokens, cached ones included."),
      ({ usage }) => usage.promptTokens,
    ],
    [
      this.#counter("cached_tokens", "Prompt tokens that were not evaluated."),
      ({ usage }) => usage.cachedTokens,
    ],
    [this.#counter("generated_tokens", "Tokens in replies."), ({ usage }) => usage.completionTokens],
    [
      this.#counter("forced_tokens", "Tokens that a grammar supplied."),
      ({ timings }) => timings.forcedTokens,
    ],
    [
      this.#counter("drafted_tokens", "Guessed tokens that were checked."),
      ({ timings }) => timings.draftedTokens,
    ],
    [
      this.#counter("accepted_tokens", "Guessed tokens that were right."),
      ({ timings }) => timings.acceptedTokens,
    ],
  ];
  readonly retries = this.#counter(
    "schema_retries",
    "Values that failed their schema and were sampled again.",
  );

  constructor(private readonly pool: ModelPool) {
    const load = (key: keyof EngineLoad) => (served: ServedModel) =>
      served.loaded?.engine.currentLoad()[key] ?? 0;
    this.#gauge("requests_running", "Sequences being evaluated.", load("running"));
    this.#gauge("requests_waiting", "Sequences that wait for room or for their reader.", load("waiting"));
    this.#gauge("cache_used_tokens", "Tokens in the KV cache.", load("cachedTokens"));
    this.#gauge(
      "cache_capacity_tokens",
      "The size of the KV cache.",
      ({ loaded }) => loaded?.engine.facts.poolTokens ?? 0,
    );
    this.#gauge("cache_ram_bytes", "Prefixes kept in RAM.", load("ramBytes"));
    this.#gauge("model_loaded", "1 while the model is loaded.", ({ loaded }) => Number(loaded !== undefined));
    this.#gauge("model_load_seconds", "How long its last load took.", ({ loadMs }) => loadMs / 1000);
  }

  /** Memory, handles and event loop delay. For a process that is ours alone. */
  watchProcess(): void {
    collectDefaultMetrics({ register: this.registry });
  }

  recordReply(model: string, done: Done): void {
    for (const [counter, count] of this.#totals) counter.inc({ model }, count(done));
    this.#queue.observe({ model }, done.timings.queueMs / 1000);
  }

  /** Series exist from the start, so that a rate sees the first increase. */
  text(): Promise<string> {
    for (const { name: model } of this.pool.models) {
      for (const counter of [this.toolCalls, this.retries, ...this.#totals.map(([total]) => total)])
        counter.inc({ model }, 0);
    }
    return this.registry.metrics();
  }

  #counter(name: string, help: string, labelNames = ["model"]): Counter {
    return new Counter({ name: `llamaloop_${name}_total`, help, labelNames, registers: [this.registry] });
  }

  #histogram(name: string, help: string, smallest: number): Histogram {
    const buckets = exponentialBuckets(smallest, 2, 16);
    return new Histogram({
      name: `llamaloop_${name}_seconds`,
      help,
      labelNames: ["model"],
      buckets,
      registers: [this.registry],
    });
  }

  #gauge(name: string, help: string, read: (served: ServedModel) => number): void {
    const collect = (): void => {
      gauge.reset();
      for (const served of this.pool.models) gauge.set({ model: served.name }, read(served));
    };
    const gauge: Gauge = new Gauge({
      name: `llamaloop_${name}`,
      help,
      labelNames: ["model"],
      registers: [this.registry],
      collect,
    });
  }
}
