import { changed, onChange } from "./changes.js";
import { patch } from "./dom.js";
import { page } from "./page.js";
import { SOURCES } from "./sources.js";

onChange(() => {
  SOURCES.forEach((source) => source.followPath());
  patch(document.getElementById("page"), page());
});
document.addEventListener("visibilitychange", () => SOURCES.forEach((source) => source.refresh()));
changed();
