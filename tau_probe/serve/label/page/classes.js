// The list of classes, and the dialog that renames or merges one.
import { $, button, counted, element, fill, number, percent } from "./dom.js";
import { classes, findClass, isAsking, model } from "./model.js";
import * as pace from "./pace.js";

const KEYS = "1234567890qwertyiopadfhlzcvbm";

export function drawClasses() {
  const shares = new Map(Object.entries(model.estimate?.by_class ?? {}));
  const suggested = isAsking() && model.state.question?.suggested;
  $("recognised").textContent = model.estimate ? "right" : "";
  fill($("classes"), model.state.classes.flatMap((slot, place) => {
    if (!slot) return [];
    const [name, count] = slot, key = KEYS[place] ?? "";
    const give = button("give", name, { "data-key": key, title: name, class: name === suggested ? "suggested" : "" });
    if (key) give.append(element("kbd", {}, key.toUpperCase()));
    const figures = [number(count), shares.has(name) ? percent(shares.get(name)) : ""];
    give.append(element("span", {}, name), ...figures.map((text) => element("small", {}, text)));
    const words = `Rename or merge ${name}`;
    return element("div", {}, give, button("rename", name, { "aria-label": words, title: words }, "✎"));
  }));
  fill($("names"), classes().map(([name]) => element("option", { value: name })));
}

// Resolves to the request to send, or to null.
export function askForName(old) {
  const count = classes().find(([name]) => name === old)[1];
  const other = () => [findClass($("new-name").value)].find((name) => name !== old);
  $("new-name").oninput = () => {
    const isEmpty = !$("new-name").value.trim();
    $("rename").textContent = isEmpty ? "Remove" : other() ? `Merge ${counted(count, "label")} into ${other()}` : "Rename";
    $("rename").disabled = isEmpty && count > 0;
  };
  $("old-name").textContent = `A new name for ${old}`;
  $("new-name").value = old;
  $("new-name").oninput();
  $("renaming").returnValue = "";
  $("renaming").showModal();
  $("new-name").select();
  return new Promise((resolve) => {
    $("renaming").onclose = () => {
      $("new-name").blur();
      pace.pressed(); // A second Enter is not to accept the suggestion.
      const request = { old, new: $("new-name").value, merge: Boolean(other()) };
      resolve($("renaming").returnValue === "rename" && request.new !== old ? request : null);
    };
  });
}
