"""Prints 40 questions on four real documents, as JSON Lines for `tightkv eval`.

A language model wrote the questions and their answers. The documents come from the system: the
Apache licence, GNU's manual page for ls, Python's poplib.py, and Python's manual for its debugger.
"""

import argparse
import inspect
import json
import poplib
import subprocess
from pathlib import Path
from pydoc_data.topics import topics

# Each question is followed by its right answers, of which a reply must contain one.
QUESTIONS: dict[str, list[tuple[str, ...]]] = {
    "licence": [
        ("Which version of the licence is this?", "2.0"),
        ("In which month and year was the licence published?", "January 2004"),
        ("What share of an entity's outstanding shares counts as control?", "fifty", "50"),
        ("Which form is the preferred one for making modifications?", "source"),
        ("With which words is a message marked so as not to count?", "Not a Contribution"),
        ("What is the title of section 3?", "Patent"),
        ("What is the title of section 8?", "Limitation of Liability"),
        ("Which word describes the licence's reach across countries?", "worldwide"),
        ("What happens to my patent licences if I start patent litigation?", "terminate"),
        ("On what basis does the Licensor provide the Work?", '"as is', "as-is", "as is basis"),
    ],
    "man page": [
        ("Which option lists subdirectories recursively?", "--recursive", " -R", "`-R"),
        ("Which option prints the index number of each file?", "--inode", " -i", "`-i"),
        ("Which option puts directories before files?", "--group-directories-first"),
        ("Which option uses powers of 1000, not 1024?", "--si"),
        ("Which option ends each line with NUL?", "--zero"),
        ("Which editor's mode is the option -D meant for?", "Emacs"),
        ("Which environment variable changes the colours?", "LS_COLORS"),
        ("What does the exit status 2 mean?", "serious"),
        ("What does the option -Q do?", "double quotes"),
        ("Who wrote this program?", "Stallman", "MacKenzie"),
    ],
    "source code": [
        ("What is the standard port?", "110"),
        ("What is the port for SSL?", "995"),
        ("What is the value of _MAXLINE?", "2048"),
        ("Who is the author of this module?", "Ascher"),
        ("Who added the POP3_SSL class?", "Urtubia"),
        ("Which exception does the class raise?", "error_proto"),
        ("Which hash function does apop use?", "md5"),
        ("Which RFC describes the UTF-8 mode?", "6856"),
        ("Which Windows error number does close ignore?", "10022"),
        ("Which protocol is recommended instead, if the server has it?", "IMAP"),
    ],
    "manual": [
        ("Which two modules does the extension interface use?", "bdb"),
        ("Which built-in function can be used instead of set_trace?", "breakpoint("),
        ("In which version was the built-in breakpoint function added?", "3.7"),
        ("Which module provides tab completion?", "readline"),
        ("Which file does the debugger read from the home directory?", ".pdbrc"),
        ("How many lines does a blank line list after a list command?", "11"),
        ("What separates several commands on one line?", ";;"),
        ("Which command sets a temporary breakpoint?", "tbreak"),
        ("Which argument stops Pdb from touching the SIGINT handler?", "nosigint"),
        ("Where does pdb.pm() find the traceback?", "last_traceback"),
    ],
}

# The documents do not answer these.
UNANSWERED = {
    "licence": [
        "How much does a commercial licence cost?",
        "Who is the president of the foundation?",
        "Which country's courts settle disputes?",
        "What is the telephone number for support?",
        "After how many years does the licence expire?",
    ],
    "man page": [
        "Which option deletes the files that are listed?",
        "In which programming language is it written?",
        "Which option sends the listing by email?",
        "How much memory does the program need?",
        "In which city was the program written?",
    ],
    "source code": [
        "Which company sponsored this module?",
        "How many unit tests does the module have?",
        "Which function encrypts attachments with PGP?",
        "What is the author's date of birth?",
        "Which database stores the downloaded messages?",
    ],
    "manual": [
        "Who invented the debugger?",
        "Which command records a video of the session?",
        "How much does the debugger cost?",
        "Which port does the remote debugger listen on?",
        "How many people use the debugger?",
    ],
}


def read_documents() -> dict[str, str]:
    return {
        "licence": (Path(__file__).parents[2] / "LICENSE").read_text(encoding="utf-8"),
        "man page": subprocess.check_output(["man", "ls"], text=True),
        "source code": inspect.getsource(poplib),
        "manual": topics["debugger"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--joined", action="store_true", help="all four as one long context")
    joined, documents = parser.parse_args().joined, read_documents()
    whole = "\n\n".join(f"# The {task}\n\n{text}" for task, text in documents.items())
    for task, questions in QUESTIONS.items():
        for question, *answers in questions:
            line = {"task": task, "context": documents[task], "question": question}
            if joined:
                about = f"This is about the {task}. {question}"
                line = {"task": "all four", "context": whole, "question": about}
            print(json.dumps(line | {"answers": answers}))


if __name__ == "__main__":
    main()
