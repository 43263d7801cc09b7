import { invalidField, LlamaloopError, messageOf } from "../errors.js";
import { inHome } from "../home.js";
import { Queue } from "../queue.js";
import {
  type EngineLoad,
  type Grammar,
  type GrammarFit,
  type Kernels,
  type Levers,
  type ModelFacts,
  type NativeImage,
  type NativeModel,
  type NativeRequest,
  native,
  type Runtime,
  type Span,
  type Update,
} from "./addon.js";
import { modelFingerprint } from "./fingerprint.js";
import { defaultThreads, usableMemory } from "./machine.js";
import { Vocabulary } from "./vocabulary.js";

const MIB = 1 << 20;
/** A quarter of the engine's read-ahead, so that a reader that keeps up never pauses its sequence. */
const ACKNOWLEDGE_TOKENS = 256;

export interface EngineOptions {
  /** One conversation's room in tokens. By default it is fitted to the model and the machine. */
  context?: number | undefined;
  /** The room that all running conversations share. By default, one conversation's. */
  pool?: number | undefined;
  threads?: number | undefined;
  /** "auto" uses a GPU if there is one, "on" insists on it. */
  gpu?: "auto" | "on" | "off" | undefined;
  kernels?: Kernels | undefined;
  /** "stock" turns off shared prefixes, forced tokens and drafts; an object sets them one by one. */
  levers?: "auto" | "stock" | Partial<Omit<Levers, "ramBytes">> | undefined;
  /** A smaller model of the same vocabulary that guesses for this one. "off" also turns off prediction heads. */
  draft?: string | undefined;
  /** The file that encodes images for it. "off" leaves one beside the model unused. */
  mmproj?: string | undefined;
  ramCacheMib?: number | undefined;
  diskCacheMib?: number | undefined;
  /** Also keeps conversations in the disk cache, where otherwise only system texts and tools go. */
  cacheConversations?: boolean | undefined;
  /** Told what went otherwise than asked, without failing. By default that is a process warning. */
  onNotice?: ((line: string) => void) | undefined;
}

export interface Adapter {
  name: string;
  /** A GGUF file. */
  path: string;
  scale: number;
}

/** As llama-server has it: an adapter by its place among the model's. Those that are left out are off. */
export type AdapterChoice = { id: number; scale?: number | undefined }[];

export interface LoadControls {
  adapters?: Adapter[] | undefined;
  signal?: AbortSignal | undefined;
  /** What the default context is fitted to. */
  memoryBytes?: number;
  /** Reads only the header and the vocabulary: the model can tokenize, but not generate. */
  describeOnly?: boolean;
}

export type GenerateRequest = Pick<NativeRequest, "scope" | "prompt" | "maxTokens" | "sampling"> &
  Partial<Omit<NativeRequest, "id" | "cacheKey">> & {
    /** Such work does not keep the process alive. */
    isBackground?: boolean;
  };

/** Leaving the loop early, or aborting its signal, cancels the work. */
export interface Generation extends AsyncIterable<Update> {
  /** Asks for an early end. The last update, with the tally, still comes. */
  stop(): void;
}

interface Active {
  updates: Queue<Update>;
  isBackground: boolean | undefined;
}

const openModels = new Set<NativeModel>();
// Static destructors must not run under a live engine thread.
process.on("exit", () => {
  for (const model of openModels) model.closeNow();
});

function leversOf({ levers, ramCacheMib }: EngineOptions): Levers {
  const ramBytes = Math.floor(
    ramCacheMib === undefined ? Math.min(8192 * MIB, usableMemory() / 8) : ramCacheMib * MIB,
  );
  if (levers === "stock") return { reuse: "own", forcedTokens: false, drafts: false, ramBytes };
  return {
    reuse: "shared",
    forcedTokens: true,
    drafts: true,
    ramBytes,
    ...(levers === "auto" ? {} : levers),
  };
}

function failureOf({ error = "", grammarIsAtFault }: Update): LlamaloopError {
  return grammarIsAtFault
    ? new LlamaloopError(
        "invalid_schema",
        `the schema or grammar is too complex to follow: ${error.split("\n")[0]}`,
      )
    : new LlamaloopError("internal", `generation failed: ${error}`);
}

/** A loaded model: the addon's typed face. It knows tokens, not chats. */
export class Engine {
  readonly vocabulary: Vocabulary;
  readonly levers: Levers;
  readonly #active = new Map<number, Active>();
  /** All that cached cells depend on, besides their tokens. llama.cpp itself checks almost none of it. */
  readonly #identity: string;
  #nextId = 0;
  #isClosed = false;

  private constructor(
    private readonly model: NativeModel,
    readonly facts: ModelFacts,
    readonly runtime: Runtime,
    readonly threads: number,
    readonly fingerprint: string,
    private readonly options: EngineOptions,
    readonly adapters: (Adapter & { fingerprint: string })[],
    /** Undefined for a model that cannot see. */
    readonly projectorFingerprint: string | undefined,
  ) {
    this.vocabulary = new Vocabulary(facts);
    this.levers = leversOf(options);
    this.#identity = `${fingerprint} llama.cpp ${runtime.llamaCpp} cells:${runtime.kernels ? `int16-${runtime.kernels}` : "f16"} gpu:${facts.gpuLayers > 0}`;
  }

  /** Loads off the event loop. Call `start` next. */
  static async load(
    path: string,
    options: EngineOptions & LoadControls = {},
    onProgress?: (fraction: number) => void,
  ): Promise<Engine> {
    const { addon, runtime } = await native(options.kernels);
    options.signal?.throwIfAborted();
    const model = new addon.Model();
    const abort = (): void => void model.close();
    openModels.add(model);
    options.signal?.addEventListener("abort", abort);
    try {
      if (options.gpu === "on" && runtime.gpus.length === 0) {
        throw new Error(
          `no GPU is usable (${runtime.gpuFailures.join("; ") || "this build has no GPU back end"})`,
        );
      }
      const {
        context = 0,
        pool = 0,
        threads = defaultThreads(),
        memoryBytes = usableMemory(),
        describeOnly = false,
      } = options;
      const draft = leversOf(options).drafts ? options.draft : "off";
      const projectorPath = options.mmproj === "off" ? "" : (options.mmproj ?? "");
      const { adapters = [] } = options;
      const facts = await model.load(
        {
          path,
          context,
          pool,
          threads,
          useGpu: options.gpu !== "off",
          hostBytes: memoryBytes,
          describeOnly,
          draftPath: draft === "off" ? "" : (draft ?? ""),
          useHead: draft !== "off",
          adapterPaths: adapters.map((adapter) => adapter.path),
          projectorPath,
        },
        onProgress,
      );
      const engine = new Engine(
        model,
        facts,
        runtime,
        threads,
        await modelFingerprint(path),
        options,
        await Promise.all(
          adapters.map(async (adapter) => ({
            ...adapter,
            fingerprint: await modelFingerprint(adapter.path),
          })),
        ),
        projectorPath ? await modelFingerprint(projectorPath) : undefined,
      );
      options.signal?.throwIfAborted();
      return engine;
    } catch (cause) {
      await model.close();
      openModels.delete(model);
      options.signal?.throwIfAborted();
      throw new LlamaloopError("model_unusable", `cannot load ${path}: ${messageOf(cause)}`, { cause });
    } finally {
      options.signal?.removeEventListener("abort", abort);
    }
  }

  /** Starts the engine's thread. Added tokens that occur in `markup` become reserved. */
  start(markup: string): void {
    const { diskCacheMib = 4096, cacheConversations = false, onNotice = process.emitWarning } = this.options;
    const disk = {
      diskFolder: inHome("prefixes"),
      diskBytes: Math.floor(diskCacheMib * MIB),
      keepsConversations: cacheConversations,
    };
    this.model.start(
      { ...this.levers, ...disk, reserved: this.vocabulary.reserve(markup) },
      (updates, diskFailure) => {
        if (diskFailure) onNotice(`The disk cache in ${disk.diskFolder} cannot be written: ${diskFailure}`);
        for (const update of updates) this.#receive(update);
      },
    );
  }

  async tokenize(spans: Span[]): Promise<Int32Array> {
    return this.#open().tokenize(spans, false);
  }

  /** For text inside a reply, before which SentencePiece must not add its space. */
  async tokenizeContinuation(spans: Span[]): Promise<Int32Array> {
    return this.#open().tokenize(spans, true);
  }

  async encode(inputs: Int32Array[]): Promise<Float32Array[]> {
    return this.#open().encode(inputs);
  }

  async layOut(image: NativeImage): Promise<Int32Array | string> {
    return this.#open().layOut(image);
  }

  /** By default every adapter is on, at the scale that it was loaded with. */
  adapterScales(choice: AdapterChoice = this.adapters.map((_, id) => ({ id }))): Float32Array {
    const scales = new Float32Array(this.adapters.length);
    for (const { id, scale } of choice) {
      const adapter = this.adapters[id];
      if (!adapter) throw invalidField("lora", `there is no adapter ${id}; this model has ${scales.length}`);
      scales[id] = scale ?? adapter.scale;
    }
    return scales.some(Boolean) ? scales : new Float32Array();
  }

  async compile(lark: string): Promise<Grammar> {
    return this.#open().compile(lark);
  }

  async fit(grammar: Grammar, tokens: Int32Array): Promise<GrammarFit> {
    return this.#open().fit(grammar, tokens);
  }

  currentLoad(): EngineLoad {
    return this.model.currentLoad();
  }

  generate(request: GenerateRequest, signal?: AbortSignal): Generation {
    const id = this.#nextId;
    this.#nextId = (id + 1) >>> 0;
    return {
      stop: () => this.model.cancel(id),
      [Symbol.asyncIterator]: () => this.#run(id, request, signal),
    };
  }

  /** Running requests fail. What belongs in the disk cache gets there. */
  async close(): Promise<void> {
    this.#isClosed = true;
    for (const { updates } of this.#active.values())
      updates.end(new LlamaloopError("unavailable", "the model was closed"));
    await this.model.close();
    openModels.delete(this.model);
  }

  #open(): NativeModel {
    if (this.#isClosed) throw new LlamaloopError("unavailable", "the model was closed");
    return this.model;
  }

  async *#run(id: number, request: GenerateRequest, signal: AbortSignal | undefined): AsyncGenerator<Update> {
    signal?.throwIfAborted();
    const active: Active = { updates: new Queue(), isBackground: request.isBackground };
    const { adapters = new Float32Array() } = request;
    const adapted = this.adapters.map(({ fingerprint }, id) =>
      adapters[id] ? `+${fingerprint}*${adapters[id]}` : "",
    );
    this.#open().submit({
      avoidedFirst: new Int32Array(),
      topLogprobs: -1,
      grammar: undefined,
      replayed: 0,
      chunks: [],
      draftHints: new Int32Array(),
      images: [],
      ...request,
      adapters,
      cacheKey: `${this.#identity}${adapted.join("")} ${request.scope}`,
      id,
    });
    this.#active.set(id, active);
    if (!active.isBackground) this.model.keepAlive(true);
    const abort = (): void => {
      this.model.cancel(id);
      active.updates.end(signal?.reason);
    };
    signal?.addEventListener("abort", abort);
    try {
      let read = 0;
      let acknowledged = 0;
      for await (const update of active.updates) {
        signal?.throwIfAborted();
        if (update.finish === "error") throw failureOf(update);
        yield update;
        read += update.tokens.length;
        if (read - acknowledged < ACKNOWLEDGE_TOKENS) continue;
        this.model.acknowledge(id, read);
        acknowledged = read;
      }
    } finally {
      signal?.removeEventListener("abort", abort);
      if (this.#active.has(id)) this.model.cancel(id);
    }
  }

  #receive(update: Update): void {
    const active = this.#active.get(update.id);
    if (!active) return;
    active.updates.push(update);
    if (!update.finish) return;
    active.updates.end();
    this.#active.delete(update.id);
    this.model.keepAlive([...this.#active.values()].some(({ isBackground }) => !isBackground));
  }
}
