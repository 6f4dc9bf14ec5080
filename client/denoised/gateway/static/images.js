// The images that wait to be sent with the next message, as data URLs.

import { byId, element } from "./dom.js";

export const attached = () => Array.from(byId("attached").querySelectorAll("img"), (image) => image.src);

export const picture = (url) => Object.assign(new Image(), { src: url, alt: "An attached image" });

export function attach(url) {
  const remove = element("button", "", "Remove");
  const item = element("span", "attachment", picture(url), remove);
  remove.type = "button";
  remove.addEventListener("click", () => {
    item.remove();
    byId("message").focus();
  });
  byId("attached").append(item);
}

export function readFiles(files) {
  for (const file of files) {
    const reader = new FileReader();
    reader.addEventListener("load", () => attach(reader.result));
    reader.addEventListener("error", () => (byId("problem").textContent = `${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  }
}
