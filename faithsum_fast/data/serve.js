// The server's page. Only the server's own escaped markup becomes HTML; all else is set as text.
(() => {
  const byId = (id) => document.getElementById(id);
  const [form, status, growing, result] = ["ask", "status", "growing", "result"].map(byId);
  const say = (words) => (status.textContent = words);
  let files = [];
  let running = null; // the AbortController of the request in progress
  let done = {}; // the last answer's `html` and `result` events

  function showFiles(chosen) {
    files = chosen;
    byId("files").replaceChildren(
      ...files.map((file) => {
        const [item, button] = ["li", "button"].map((name) => document.createElement(name));
        Object.assign(button, { type: "button", textContent: `${file.name} ✕`, ariaLabel: `Remove ${file.name}` });
        button.onclick = () => (showFiles(files.filter((each) => each !== file)), byId("choose").focus());
        item.append(button);
        return item;
      }),
    );
  }

  function addFiles(added) {
    showFiles([...files.filter((old) => !added.some((each) => each.name === old.name)), ...added]);
    if (!running) say(`${files.length === 1 ? "1 file" : `${files.length} files`} ready. Choose Summarise.`);
    byId("go").focus();
  }

  function setRunning(controller) {
    if (document.activeElement === byId("stop")) byId("go").focus();
    running = controller;
    byId("go").ariaDisabled = String(Boolean(controller));
    byId("stop").hidden = !controller;
  }

  function requestBody() {
    const body = new FormData(form);
    for (const name of ["document", "question"]) if (!body.get(name).trim()) body.delete(name);
    if (!files.length && !body.has("document")) throw new Error("There is nothing to summarise: paste some text or choose a file.");
    // Sent as a file, pasted text has its wrapped lines joined, and a name in the result.
    const pasted = body.has("document") ? [new File([body.get("document")], "Pasted text")] : [];
    body.delete("document");
    for (const file of [...pasted, ...files]) body.append("file", file);
    const most = Number(form.dataset.mostBytes);
    if ([...pasted, ...files].reduce((sum, file) => sum + file.size, 0) > most)
      throw new Error(`That is over this server's limit of ${most / 2 ** 20} MiB.`);
    body.set("stream", "true");
    body.set("html", "true");
    return body;
  }

  async function send(body, signal) {
    const key = byId("key").value.trim();
    const headers = key ? { Authorization: `Bearer ${key}` } : {};
    for (;;) {
      const response = await fetch("v1/summarize", { method: "POST", body, headers, signal });
      if (response.ok) return response;
      if (response.status === 401) throw new Error(key ? "The API key is wrong." : "This server needs its API key.");
      const { error } = await response.json().catch(() => ({ error: { message: `The server answered ${response.status}.` } }));
      const waiting = { loading: "Waiting for the model to load…", queue_full: "The server is busy. Waiting for a turn…" }[error.code];
      if (!waiting) throw new Error(error.message);
      say(waiting);
      await new Promise((resume) => {
        setTimeout(resume, 1000 * response.headers.get("Retry-After"));
        signal.onabort = resume;
      });
    }
  }

  async function* events(response) {
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let rest = "", read; !(read = await reader.read()).done; ) {
      const blocks = (rest + read.value).split("\n\n");
      rest = blocks.pop();
      for (const block of blocks) {
        const found = /^event: (\w+)\ndata: (.*)$/s.exec(block);
        if (found) yield [found[1], JSON.parse(found[2])];
      }
    }
  }

  async function summarise(body, signal) {
    say("Sending…");
    const response = await send(body, signal);
    say("Reading the text…");
    for await (const [name, data] of events(response)) {
      if (name === "error") throw new Error(data.error.message);
      if (name === "progress") say(`Reading the text: ${data.done} of ${data.total} parts done…`);
      if (name === "text") {
        // Offsets count characters, where a string's own count UTF-16 units.
        growing.textContent = [...growing.textContent].slice(0, data.start).join("") + data.text;
        growing.hidden = false;
        say("Writing…");
      }
      done[name] = data;
    }
    if (!done.result) throw new TypeError();
    growing.hidden = true;
    result.innerHTML = done.html.article;
    byId("actions").hidden = false;
    say("Done. Choose a sentence to see its evidence.");
    if (document.activeElement.matches("body, #go, #stop")) result.querySelector(".fs-claim")?.focus();
  }

  form.onsubmit = async (event) => {
    event.preventDefault();
    if (running) return;
    byId("error").hidden = true;
    try {
      const body = requestBody();
      done = {};
      for (const each of [growing, result]) each.replaceChildren();
      growing.hidden = byId("actions").hidden = true;
      setRunning(new AbortController());
      await summarise(body, running.signal);
    } catch (error) {
      if (running?.signal.aborted) return say(growing.hidden ? "Stopped." : "Stopped. This summary is unfinished.");
      const message = error instanceof TypeError ? "The connection to the server was lost." : error.message;
      Object.assign(byId("error"), { hidden: false, textContent: message[0].toUpperCase() + message.slice(1) });
      say("There is no new summary.");
    } finally {
      setRunning(null);
    }
  };

  function save(text, type, name) {
    const href = URL.createObjectURL(new Blob([text], { type }));
    Object.assign(document.createElement("a"), { href, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60000);
  }

  byId("stop").onclick = () => running?.abort();
  byId("choose").onclick = () => byId("picker").click();
  byId("picker").onchange = ({ target }) => (addFiles([...target.files]), (target.value = ""));
  byId("save-page").onclick = () => save(done.html.page, "text/html", "summary.html");
  byId("save-row").onclick = () => save(`${JSON.stringify(done.result)}\n`, "application/json", "summary.jsonl");
  byId("copy").onclick = async () => {
    try {
      await navigator.clipboard.writeText(done.result.summary);
      say("The summary is copied.");
    } catch {
      say("The browser does not let this page copy. Select the summary, and copy it yourself.");
    }
  };
  document.onkeydown = ({ key, ctrlKey, metaKey }) => {
    if (key === "Escape") running?.abort();
    if (key === "Enter" && (ctrlKey || metaKey)) form.requestSubmit();
  };
  for (const type of ["dragover", "dragleave", "drop"])
    document.addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      document.body.classList.toggle("dragging", type === "dragover");
      if (type === "drop") addFiles([...event.dataTransfer.files]);
    });
})();
