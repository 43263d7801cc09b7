import { EventEmitter, once, setMaxListeners } from "node:events";
import { type Logger, pino } from "pino";
import type { Accepted, ChatEvent, Done } from "../chat/types.js";
import { LlamaloopError, toLlamaloopError, unsupportedField } from "../errors.js";
import type { Lease, ModelPool } from "../models/pool.js";
import type { Frame, Protocol, ReplyWriter, Translation } from "../protocols/protocol.js";
import { ResponseStore } from "../protocols/responses/store.js";
import { Access, type AccessOptions } from "./access.js";
import { Metrics } from "./metrics.js";

export interface ServiceOptions extends AccessOptions {
  /** Requests that one API key may have running or waiting. */
  maxQueue?: number | undefined;
  /** The largest body or WebSocket frame. */
  maxBodyMib?: number | undefined;
  /** Put in response ids, for a load balancer. */
  replica?: string | undefined;
  heartbeatMs?: number | undefined;
  logger?: Logger | undefined;
}

/** One request, whatever carries it. Aborting it stops its work. */
export interface Call {
  id: string;
  protocol: Protocol;
  scope: string;
  controller: AbortController;
  /** Set for a request of the Responses API, which can be cancelled by it. */
  responseId?: string;
  isRecorded?: boolean;
}

/** Where a transport takes a reply. */
export interface Sink {
  /** The request was accepted: from here on, errors come as frames. */
  begin(writer: ReplyWriter): void;
  /** Returns a promise when the reader is behind. Frames that `canWait` may leave with the next ones. */
  send(frames: Frame[], canWait?: boolean): Promise<void> | undefined;
}

/** What all transports share: admission, models, metrics and logs. */
export class Service {
  state: "loading" | "ready" | "draining" = "loading";
  readonly access: Access;
  readonly metrics: Metrics;
  readonly responses: ResponseStore;
  readonly log: Logger;
  readonly maxBodyBytes: number;
  readonly heartbeatMs: number;
  readonly #maxQueue: number;
  /** Each call, with how many sequences it runs. */
  readonly #calls = new Map<Call, number>();
  readonly #ended = new EventEmitter().setMaxListeners(0);

  constructor(
    readonly pool: ModelPool,
    options: ServiceOptions = {},
  ) {
    this.access = new Access(options);
    this.metrics = new Metrics(pool);
    this.responses = new ResponseStore(options.replica);
    this.log = options.logger ?? pino({ enabled: false });
    this.maxBodyBytes = (options.maxBodyMib ?? 16) * 2 ** 20;
    this.heartbeatMs = options.heartbeatMs ?? 10_000;
    this.#maxQueue = options.maxQueue ?? 256;
  }

  checkReady(): void {
    if (this.state === "ready") return;
    throw new LlamaloopError(
      "unavailable",
      this.state === "loading" ? "Loading model" : "the server is shutting down",
    );
  }

  /** Runs `work` as an admitted request, which a shutdown waits for. `work` may add to its log line. */
  async admitted<T>(call: Call, weight: number, work: (line: Frame) => Promise<T>): Promise<T> {
    this.checkReady();
    let queued = 0;
    for (const [other, count] of this.#calls) if (other.scope === call.scope) queued += count;
    if (queued > 0 && queued + weight > this.#maxQueue) {
      throw new LlamaloopError(
        "queue_full",
        `the limit of ${this.#maxQueue} running and waiting requests is reached`,
      );
    }
    this.#calls.set(call, weight);
    const started = performance.now();
    const line: Frame = { model: "" };
    try {
      const result = await work(line);
      this.record(call, undefined, line);
      this.metrics.duration.observe({ model: String(line.model) }, (performance.now() - started) / 1000);
      return result;
    } catch (cause) {
      const error = toLlamaloopError(call.controller.signal.reason ?? cause);
      this.record(call, error, line);
      throw error;
    } finally {
      this.#calls.delete(call);
      this.#ended.emit("ended");
    }
  }

  withModel<T>(
    call: Call,
    wanted: { model: string | undefined; keepAliveMs?: number | undefined },
    work: (lease: Lease, line: Frame) => Promise<T>,
    weight = 1,
  ): Promise<T> {
    return this.admitted(call, weight, async (line) => {
      const lease = await this.pool.lease(wanted.model, call.controller.signal, wanted.keepAliveMs);
      line.model = lease.name;
      return work(lease, line).finally(lease.release);
    });
  }

  /** Generates a reply into `sink`. It rejects on any failure, after sending its frames if it had begun. */
  reply(call: Call, translation: Translation, sink: Sink): Promise<ReplyWriter> {
    const arrived = performance.now();
    const { controller, scope } = call;
    const { signal } = controller;
    const work = async ({ model, name, loadMs }: Lease, line: Frame): Promise<ReplyWriter> => {
      if (translation.needsReasoning && !model.template?.traits.reasoning) {
        throw unsupportedField("think", `"${name}" does not support thinking`);
      }
      setMaxListeners(0, signal);
      let preparing: ReturnType<typeof model.prepare> | undefined;
      const choices = await Promise.all(
        translation.requests.map(async (given) => {
          const lora = given.sampling?.lora ?? this.pool.adaptersFor(translation.model);
          const request = { ...given, sampling: { ...given.sampling, lora } };
          if (!("messages" in request)) return model.complete({ ...request, scope }, signal);
          preparing ??= model.prepare({ ...request, scope }, signal);
          return (await preparing)(request.sampling);
        }),
      ).catch((error): Accepted[] => {
        if (!translation.streamsOverflow || error?.code !== "context_length_exceeded") throw error;
        const events = { [Symbol.asyncIterator]: () => ({ next: () => Promise.reject(error) }) };
        return [{ promptTokens: 0, events }];
      });
      signal.throwIfAborted();
      const fingerprint = `fp_${model.engine.fingerprint.slice(0, 12)}`;
      const writer = translation.writer({
        model: name,
        fingerprint,
        loadMs,
        promptTokens: choices[0]?.promptTokens ?? 0,
      });
      const pump = async ({ events }: Accepted, choice: number): Promise<void> => {
        const observe = this.#observer(call, name, arrived, line);
        for await (const event of events) {
          observe(event);
          const backlog = sink.send(writer.write(event, choice), "text" in event);
          if (backlog) await backlog;
        }
      };
      sink.begin(writer);
      try {
        await sink.send(writer.open());
        await Promise.all(choices.map(pump));
      } catch (cause) {
        // Ends the other choices too.
        controller.abort(toLlamaloopError(cause));
        const error = toLlamaloopError(signal.reason);
        this.metrics.retries.inc({ model: name }, error.details.retries ?? 0);
        sink.send(writer.fail(error))?.catch(() => {});
        throw error;
      }
      sink.send(writer.close())?.catch(() => {});
      return writer;
    };
    const model = this.pool.nameForText(translation.model);
    return this.withModel(call, { ...translation, model }, work, Math.max(1, translation.requests.length));
  }

  /** Counts and logs a request's end, once. Messages are left out where they might quote the client. */
  record(call: Call, error: LlamaloopError | undefined, line: Frame = { model: "" }): void {
    if (call.isRecorded) return;
    call.isRecorded = true;
    const [protocol, outcome] = [call.protocol.name, error?.code ?? "ok"];
    this.metrics.requests.inc({ protocol, model: String(line.model), outcome });
    const entry = { id: call.id, protocol, outcome, ...line };
    if (error?.status === 500) this.log.error({ ...entry, error: error.message.split("\n")[0] }, "request");
    else this.log.info(entry, "request");
  }

  /** Aborts the call that is writing a response, and waits for it to end. */
  async cancel(scope: string, responseId: string): Promise<void> {
    const call = [...this.#calls.keys()].find(
      (other) => other.scope === scope && other.responseId === responseId,
    );
    call?.controller.abort(new LlamaloopError("cancelled", "the response was cancelled"));
    while (call && this.#calls.has(call)) await once(this.#ended, "ended");
  }

  /** Stops admitting, lets requests finish until the deadline, and then ends the rest with an error. */
  async drain(deadlineMs: number): Promise<void> {
    this.state = "draining";
    const deadline = setTimeout(() => {
      const error = new LlamaloopError("unavailable", "the server is shutting down");
      for (const { controller } of this.#calls.keys()) controller.abort(error);
    }, deadlineMs);
    while (this.#calls.size > 0) await once(this.#ended, "ended");
    clearTimeout(deadline);
  }

  #observer(call: Call, model: string, arrived: number, line: Frame): (event: ChatEvent) => void {
    const { metrics } = this;
    const betweenTokens = metrics.betweenTokens.labels({ model });
    let last: number | undefined;
    const finish = (done: Done): void => {
      metrics.recordReply(model, done);
      metrics.retries.inc({ model }, done.timings.retries);
      Object.assign(line, {
        finish: done.reason,
        ...done.usage,
        ms: Math.round(performance.now() - arrived),
      });
      const { cacheMiss } = done.timings;
      const { promptTokens, cachedTokens } = done.usage;
      if (cacheMiss) this.log.debug({ id: call.id, ...cacheMiss, promptTokens, cachedTokens }, "cache miss");
    };
    return (event) => {
      if (event.type === "done") return finish(event);
      if (event.type === "call-end") return metrics.toolCalls.inc({ model });
      const now = performance.now();
      if (last === undefined) metrics.firstToken.observe({ model }, (now - arrived) / 1000);
      else betweenTokens.observe((now - last) / 1000);
      last = now;
    };
  }
}
