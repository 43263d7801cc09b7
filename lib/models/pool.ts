import { EventEmitter, once } from "node:events";
import { ChatModel, type ModelFiles, type ModelOptions } from "../chat/model.js";
import type { AdapterChoice, LoadControls } from "../engine/engine.js";
import { usableMemory } from "../engine/machine.js";
import { LlamaloopError } from "../errors.js";
import { type ModelCard, modelCard } from "./card.js";
import { modelFiles, type NamedOptions } from "./companions.js";
import type { FetchOptions } from "./progress.js";
import { hubSource, type LocalModel } from "./resolve.js";

const DEFAULT_KEEP_ALIVE_MS = 5 * 60_000;
const LONGEST_TIMER_MS = 2 ** 31 - 1;

export interface PoolOptions extends NamedOptions {
  /** How long a model other than the first stays loaded after its last request. */
  keepAliveMs?: number | undefined;
  /** What loaded models may use together. */
  memoryMib?: number | undefined;
}

export interface ServedModel extends LocalModel {
  card: ModelCard;
  loaded: ChatModel | undefined;
  loadMs: number;
  /** When it will be unloaded if it stays idle. */
  expires: number;
}

interface Entry extends ServedModel {
  users: number;
  lastUsed: number;
  keepAliveMs: number;
  memoryBytes: number;
  files?: ModelFiles;
  timer?: NodeJS.Timeout;
  /** Its owner closes it. */
  isBorrowed?: boolean;
}

/** A model that stays loaded until `release`. */
export interface Lease {
  name: string;
  model: ChatModel;
  /** The time spent waiting for it to load. */
  loadMs: number;
  release(): void;
}

const plainName = (name: string): string => name.replace(/:latest$/, "").toLowerCase();

const adapterIndex = ({ adapters }: ModelCard, name = ""): number =>
  adapters.findIndex((own) => own && plainName(own) === plainName(name));

/** The models that a server offers: loaded on demand, unloaded when idle or when memory is short. */
export class ModelPool {
  /** Whether a name that is not known means the first model. */
  answersToAnyName = true;
  readonly #entries: Entry[] = [];
  readonly #idle = new EventEmitter().setMaxListeners(0);
  readonly #closing = new AbortController();
  /** Loads happen one at a time, so that each sees the memory that the last one took. */
  #loads: Promise<unknown> = Promise.resolve();
  /** The busy model whose memory a load waits for. Its new requests queue behind that load. */
  #leaving: Entry | undefined;

  constructor(private readonly options: PoolOptions = {}) {}

  get models(): readonly ServedModel[] {
    return this.#entries;
  }

  /** Of each model, and of each adapter under its own name. */
  get cards(): ModelCard[] {
    return this.#entries.flatMap(({ card }) => [
      card,
      ...card.adapters.flatMap((name) => (name ? { ...card, name } : [])),
    ]);
  }

  cardOf(name: string | undefined): ModelCard {
    const { card } = this.find(name);
    return { ...card, name: card.adapters[adapterIndex(card, name)] ?? card.name };
  }

  /** An adapter's name picks it alone, and its model's name none that was added. Any other name leaves all on. */
  adaptersFor(name: string | undefined): AdapterChoice | undefined {
    const card = name === undefined ? undefined : this.findExact(name)?.card;
    const picked = card && adapterIndex(card, name);
    return card?.adapters.flatMap((own, id) => (!own || id === picked ? { id } : []));
  }

  /** Offers a model. The first is loaded and stays; of others only the header and the vocabulary are read. */
  async add(local: LocalModel, onProgress?: FetchOptions["onProgress"]): Promise<ServedModel> {
    const known = this.#entries.find(({ name }) => plainName(name) === plainName(local.name));
    if (known?.path === local.path) return known;
    const isFirst = this.#entries.length === 0;
    const started = performance.now();
    // Files that are named belong to the first model.
    const { draft, mmproj, context, kernels } = this.options;
    const shared = {
      context,
      kernels,
      draft: draft === "off" ? draft : undefined,
      mmproj: mmproj === "off" ? mmproj : undefined,
    };
    const files = await modelFiles(local, { ...(isFirst ? this.options : shared), onProgress });
    const model = await ChatModel.load(
      local.path,
      { ...this.#loadOptions(), ...files, describeOnly: !isFirst },
      (completed) => onProgress?.({ stage: "load", name: local.name, completed, total: 1 }),
    );
    const entry = this.#entry(
      local,
      model,
      await modelCard(local, model),
      isFirst ? Infinity : (this.options.keepAliveMs ?? DEFAULT_KEEP_ALIVE_MS),
    );
    entry.files = files;
    if (isFirst) entry.loadMs = performance.now() - started;
    else await this.#unload(entry);
    if (known) await this.remove(known);
    this.#entries.push(entry);
    return entry;
  }

  /** Offers a model that is already loaded, and that its owner also uses. */
  share(local: LocalModel, model: ChatModel, card: ModelCard): void {
    this.#entries.push({ ...this.#entry(local, model, card, Infinity), isBorrowed: true });
  }

  /** Only the exact name, or another name of the same hub model. */
  findExact(name: string): ServedModel | undefined {
    const source = hubSource(name)?.toLowerCase();
    return (
      this.#entries.find((entry) => plainName(entry.name) === plainName(name)) ??
      this.#entries.find(({ card }) => adapterIndex(card, name) >= 0) ??
      this.#entries.find((entry) => source && hubSource(entry.name)?.toLowerCase() === source)
    );
  }

  find(name: string | undefined): ServedModel {
    const first = name === undefined || this.answersToAnyName ? this.#entries[0] : undefined;
    const found = (name === undefined ? undefined : this.findExact(name)) ?? first;
    if (found) return found;
    const offered = this.cards.map((card) => card.name).join(", ");
    throw new LlamaloopError(
      "model_not_found",
      `model '${name?.slice(0, 200) ?? ""}' not found; this server has: ${offered}`,
      { param: "model" },
    );
  }

  /** Agents ask for their vendor's model by name. Where only one model writes text, any name means that one. */
  nameForText(name: string | undefined): string | undefined {
    const writers = this.#entries.filter(({ card }) => card.capabilities.includes("completion"));
    const isFree = name === undefined || (writers.length === 1 && !this.findExact(name));
    return (isFree ? writers[0]?.name : undefined) ?? name;
  }

  async lease(name: string | undefined, signal: AbortSignal, keepAliveMs?: number): Promise<Lease> {
    const entry = this.find(name) as Entry;
    const started = performance.now();
    let model = entry.loaded;
    if (model && entry !== this.#leaving) {
      entry.users++;
    } else {
      const loading = this.#loads.then(() => this.#loadForUse(entry, signal));
      this.#loads = Promise.allSettled([loading]).then(() => {
        this.#leaving = undefined;
      });
      model = await loading;
    }
    clearTimeout(entry.timer);
    entry.keepAliveMs = keepAliveMs ?? entry.keepAliveMs;
    entry.expires = Date.now() + entry.keepAliveMs;
    const release = (): void => this.#release(entry);
    return {
      name: entry.card.adapters[adapterIndex(entry.card, name)] ?? entry.name,
      model,
      loadMs: performance.now() - started,
      release,
    };
  }

  /** Stops offering a model, and unloads it once its requests have ended. */
  async remove(served: ServedModel): Promise<void> {
    const entry = served as Entry;
    if (this.#entries.includes(entry)) this.#entries.splice(this.#entries.indexOf(entry), 1);
    while (entry.users > 0) await once(this.#idle, "idle");
    await this.#unload(entry);
  }

  async close(): Promise<void> {
    this.#closing.abort(new LlamaloopError("unavailable", "the server is shutting down"));
    await this.#loads;
    await Promise.all(this.#entries.map((entry) => this.#unload(entry)));
  }

  #entry(local: LocalModel, loaded: ChatModel, card: ModelCard, keepAliveMs: number): Entry {
    const { memoryBytes } = loaded.engine.facts;
    return {
      ...local,
      card,
      loaded,
      loadMs: 0,
      expires: Infinity,
      users: 0,
      lastUsed: Date.now(),
      keepAliveMs,
      memoryBytes,
    };
  }

  #loadOptions(): ModelOptions & LoadControls & { memoryBytes: number } {
    const { memoryMib } = this.options;
    return {
      ...this.options,
      memoryBytes: memoryMib ? memoryMib * 2 ** 20 : usableMemory(),
      signal: this.#closing.signal,
    };
  }

  async #loadForUse(entry: Entry, signal: AbortSignal): Promise<ChatModel> {
    const options = this.#loadOptions();
    while (!entry.loaded) {
      signal.throwIfAborted();
      const others = this.#entries.filter(({ loaded }) => loaded);
      const needed = others.reduce((sum, { memoryBytes }) => sum + memoryBytes, entry.memoryBytes);
      const movable = others.filter(({ isBorrowed }) => !isBorrowed);
      const [quietest] = movable.sort((a, b) => a.users - b.users || a.lastUsed - b.lastUsed);
      if (needed <= options.memoryBytes || !quietest) {
        const started = performance.now();
        entry.loaded = await ChatModel.load(entry.path, { ...options, ...entry.files });
        entry.loadMs = performance.now() - started;
      } else if (quietest.users === 0) {
        await this.#unload(quietest);
      } else {
        if (!this.#leaving?.users) this.#leaving = quietest;
        await once(this.#idle, "idle", { signal });
      }
    }
    entry.users++;
    return entry.loaded;
  }

  #release(entry: Entry): void {
    entry.lastUsed = Date.now();
    entry.expires = entry.lastUsed + entry.keepAliveMs;
    if (--entry.users > 0) return;
    if (entry.keepAliveMs === 0) void this.#unload(entry);
    else if (entry.keepAliveMs <= LONGEST_TIMER_MS)
      entry.timer = setTimeout(() => this.#unload(entry), entry.keepAliveMs).unref();
    this.#idle.emit("idle");
  }

  async #unload(entry: Entry): Promise<void> {
    if (entry.isBorrowed) return;
    const { loaded } = entry;
    clearTimeout(entry.timer);
    entry.loaded = undefined;
    // A request's keep_alive lasts for as long as the model stays loaded.
    entry.keepAliveMs =
      entry === this.#entries[0] ? Infinity : (this.options.keepAliveMs ?? DEFAULT_KEEP_ALIVE_MS);
    await loaded?.close();
  }
}
