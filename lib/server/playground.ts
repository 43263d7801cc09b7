import { fileURLToPath } from "node:url";
import { Router } from "express";
import type { Routes } from "./route.js";

const root = fileURLToPath(new URL("../../playground", import.meta.url));
const POLICY =
  "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

/** The page needs no key; the WebSocket that it opens does. */
export function playgroundRoutes(routes: Routes): Router {
  const file = (name: string): ReturnType<Routes["handle"]> =>
    routes.handle(
      ({ response }) => void response.set("content-security-policy", POLICY).sendFile(name, { root }),
      "open",
    );
  // Its links are relative, so that it works under a proxy's path; a trailing slash would break them.
  return Router({ strict: true })
    .get("/playground", file("index.html"))
    .get(
      "/playground/",
      routes.handle(({ response }) => void response.redirect("../playground"), "open"),
    )
    .get("/playground/page.js", file("page.js"))
    .get("/playground/style.css", file("style.css"));
}
