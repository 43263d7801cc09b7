export const WebSocket: unknown = Reflect.get(globalThis, "WebSocket");
