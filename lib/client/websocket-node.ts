// Node 20 has no WebSocket of its own. package.json's `imports` gives browsers the other file.
export { WebSocket } from "ws";
