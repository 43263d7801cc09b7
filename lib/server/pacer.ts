/** A screen shows no more than this often. */
const WINDOW_MS = 16;

/**
 * Sends tokens that follow each other closely in one write, since a system call costs more than all
 * else that a token needs. A token after a pause, and anything urgent, leaves at once.
 */
export class Pacer {
  #pending: string[] = [];
  #window: NodeJS.Timeout | undefined;

  constructor(private readonly write: (texts: string[]) => void) {}

  push(texts: string[], isUrgent: boolean): void {
    this.#pending.push(...texts);
    if (isUrgent) this.flush();
    else if (!this.#window) this.#flushAndWait();
  }

  flush(): void {
    clearTimeout(this.#window);
    this.#window = undefined;
    if (this.#pending.length > 0) this.write(this.#pending.splice(0));
  }

  #flushAndWait(): void {
    const wasBusy = this.#pending.length > 0;
    this.flush();
    if (wasBusy) this.#window = setTimeout(() => this.#flushAndWait(), WINDOW_MS);
  }
}
