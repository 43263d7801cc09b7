export interface Progress {
  stage: "download" | "convert" | "quantize" | "load";
  /** The file or model being worked on. */
  name: string;
  /** Bytes for a download; otherwise a share of `total`. */
  completed: number;
  total: number;
  /** A download's hash. */
  digest?: string;
}

export interface FetchOptions {
  onProgress?: ((progress: Progress) => void) | undefined;
  signal?: AbortSignal | undefined;
}
