"""The English trigger lexicon of `assertion.py`.

Every expression is matched against lowercase text with single spaces, no Markdown marks, and "n't" expanded to " not".
"""

import re


def _join(words: str) -> str:
    """Return a group that matches any of the space-separated `words`. An underscore in a word stands for a space."""
    return rf"(?:{'|'.join(words.split()).replace('_', ' ')})(?![\w-])"


def _compile(*alternatives: str) -> re.Pattern[str]:
    """Compile `alternatives`, each of which starts at the start of a word."""
    return re.compile(rf"(?<![\w-])(?:{'|'.join(alternatives)})")


_WORD = r"[^\s,;:()|?!]+"
_END = r"(?= ?(?:[,;:.!?()|\n]|- |$))"
_BE = _join("is are was were has_been have_been had_been got gets")
_FINITE = _join("is are was were will would must should has have go goes get gets lands? ends?_up")
_DETERMINER = _join("the a an our your my its their")
_PREPOSITION = _join("on in at to by with from for of as under into via after about")
_FUNCTION_WORD = (
    rf"(?:{_FINITE}|{_DETERMINER}|{_PREPOSITION}|"
    + _join("and or nor but not no so if it we they you i that which who because do does did can could had never now")
    + ")"
)
_CONTENT_WORD = rf"(?!{_FUNCTION_WORD})[\w#/$](?:[\w/'%-]|[.,](?=\w))*+"
_ITEM = rf"(?:{_PREPOSITION} )?(?:{_DETERMINER} )?{_CONTENT_WORD}(?: {_CONTENT_WORD}){{0,2}}"
_ADVERB = _join(r"\w+ly since later then also just now long already first once")
_ADVERBS = rf"(?:{_ADVERB} ){{0,2}}"
_NEGATOR = _join("not no never neither nor none nothing nobody nowhere")
_POSSIBLY = _join("maybe perhaps possibly might could may alternatively")
_OLD = _join("old older former previous prior earlier outdated obsolete stale legacy deprecated superseded retired")
_VALUE = _join("value one setting name number figure decision choice answer limit option")
_DISCARDED = _join(
    """replaced superseded dropped rejected retired deprecated abandoned discarded cancell?ed reverted removed scrapped
    decommissioned discontinued withdrawn revoked renamed overridden overruled vetoed ruled_out phased_out shut_down
    rolled_back turned_down swapped_out ditched dismissed terminated obsolete outdated out_of_date stale gone history
    defunct expired"""
)
_FALSE = _join("wrong incorrect false invalid untrue mistaken irrelevant unrelated a_mistake a_typo a_red_herring")
_CHANGE = _join(
    r"""chang\w+ mov\w+ switch\w* migrat\w+ rais\w+ lower\w* increas\w+ decreas\w+ reduc\w+ bump\w* updat\w+ upgrad\w+
    downgrad\w+ renam\w+ shorten\w* extend\w* cut went gone revis\w+ correct\w+ transfer\w* shift\w* swap\w* hand\w+
    rotat\w+ dropp\w+ reassign\w* relocat\w+ pass\w+ adjust\w* doubled halved up down"""
)

# Scope. A trigger applies to a mention only if no terminator lies between them.
SENTENCE_END = re.compile(r"(?<!\be\.g)(?<!\bi\.e)(?<!\bvs)[.!?]+\)?(?: |$)|\n")
SOFT_LINE_BREAK = re.compile(rf"\b({_DETERMINER}|{_PREPOSITION}|not|or|nor|is|be|longer)\n(?![-+|#\n]|\d+[.)] )")
PARENTHESIS = re.compile(r" ?\([^()]*\)|(?:(?<= not)|(?<= never)), [^,]{1,40},(?= (?!(?:it|but|we|they)\b))")
TERMINATOR = re.compile(
    r"[;:(|]|,(?!\d)| - |->|=>|(?<![\w-])"
    + _join(
        """but however although though because since so and while whereas until unless before therefore hence due_to
        why where (?<!rather_)(?<!other_)than beyond exceed(?:s|ing)? past above now(?=_(?:it|we|they|the))
        in_favou?r_of instead(?!_of) only back"""
    )
)
LIST_HEAD = re.compile(rf"(?:, {_ITEM})*(?:,? (?:or|nor|and)|,) (?:{_DETERMINER} )?$")
LIST_TAIL = re.compile(rf"(?:, {_ITEM})*,? (?:or|nor|and) {_ITEM}{_END}")
LIST_END = re.compile(rf", {_ITEM},? (?:or|nor|and) (?:{_DETERMINER} )?$")
NOUN_TAIL = re.compile(
    rf"[\w/%-]*+(?: (?!{_ADVERB}|used |fell |gave |until |may |might |no[tw] ){_CONTENT_WORD}){{0,2}}"
)
"""The rest of a mention's noun phrase, such as a unit."""

# Negation.
PSEUDO_NEGATION = _compile(
    rf"not {_join('only just forget forgotten mistaken wrong surprisingly to_mention hesitate doubt')}",
    rf"(?:no|not|never) (?:been )?{_join('changes? changed moved')}(?: from)?",
    rf"(?:no|never|without) (?:a |any )?{_join('doubt question wonder left forget problem worries')}",
    rf"{_join('account ref reference ticket')} no\b",
    rf"(?:nothing|nobody|nowhere|no one|none|no {_WORD}|not (?:{_WORD} ){{1,3}}any\w*)"
    r" (?:else )?(?:other than|except|besides)",
    rf"^(?:rather than|instead of) (?:{_WORD} ){{1,4}}?{_join('it we they you')}",
    rf"not {_join('accepted allowed permitted supported tolerated')} by",
    # A negation in a condition or a relative clause does not reach the main clause.
    rf"^(?:if|when|whenever|once) (?:{_WORD} ){{0,4}}?{_NEGATOR}",
    rf"(?<=\w )(?:that|which|who) (?:{_WORD} ){{0,2}}?{_NEGATOR} (?:{_WORD} ){{1,5}}?{_FINITE}",
    rf"(?:that|which|who) (?:{_WORD} ){{0,2}}?{_NEGATOR} (?:{_WORD} ){{1,3}}within $",
    # A second negation cancels the first: "do not edit it without X".
    rf"{_NEGATOR} (?:{_WORD} ){{0,10}}?without\b",
    # Limits and owners are presupposed: "must not go over X", "I have no password for X".
    rf"not (?:{_WORD} ){{1,3}}?over $",
    rf"{_NEGATOR} (?:{_WORD} ){{0,3}}?(?<=\b(?:the|its) |\b(?:any) |.\bno |..\ba )"
    rf"(?!{_join(r'need\w* evidence records? results? match\w* support entry reason basis memory information hits?')})"
    rf"{_WORD} for\b",
)
NEGATION = _compile(
    _NEGATOR,
    rf"(?:you|one) (?:might|may|would) (?:have )?{_join('think thought assumed? expect(?:ed)?')}",
    _join("instead_of rather_than other_than as_opposed_to in_place_of unable unlikely doubt doubtful unaware hardly"),
    _join("(?:false|untrue|wrong|incorrect|a_myth)_(?:that|to) (?:decided|opted|voted|advised?|recommend)_against"),
    rf"{_join('except except_for excluding unlike avoid ignore disregard forget skip')} (?:{_WORD} ){{0,2}}$",
    rf"{_join('ahead proceed fine it works? can')} (?:{_WORD} ){{0,2}}without (?:{_WORD} ){{0,4}}$",
    rf"{_join('rejected rejecting ruled_out rule_out vetoed turned_down declined')} (?:{_ITEM} ?)?(?:the )?$",
    rf"{_join('chose chosen picked selected preferr?e?d? went_with won')} (?:{_WORD} ){{0,3}}over (?:the )?$",
)
EXCLUSION = re.compile(rf"(?:\bany(?:thing|where|one)|\bany {_WORD}) but (?:the )?$|(?:!=|≠) ?$")
COMPARISON = _compile(
    rf"{_join('than over above beyond exceeding exceeds? after within without past lacking because')}"
)
"""Before a mention, shows that a following verb has another subject: "files over X are rejected"."""
POST_NEGATION = re.compile(
    rf" {_ADVERBS}(?:{_BE} {_ADVERBS}(?:{_FALSE}|out{_END})"
    rf"|(?:{_BE} {_ADVERBS}(?:not|never|nowhere)|(?:has|have|can|will|could|should|must|would) (?:not|never) be(?:en)?)"
    rf" (?!{_join(r'only just able optional negotiable configurable new set_in changed exceeded skipped the_default')}"
    rf"|(?:\w+ ){{0,3}}in (?:the|this|any) (?:repo|code|file|config|source|doc))"
    r"|(?:has|have|had) nothing to do|(?:plays?|played|has|had) no (?:role|part))"
)
NEGATED_VERB = re.compile(rf" {_ADVERBS}(?:(?:do|does|did|will|has|have) {_ADVERBS}not|never) {_ADVERBS}(\w+)")
BEHAVIOR_VERB = re.compile(
    r"accept|allow|permit|support|tolerat|handl|take|like|let|process|cope|chang|expir|requir|retr|keep|stor|fail|show"
)
"""Negating one of these verbs describes its subject and does not deny it, unless the question has the same verb."""

# Superseded values.
SUPERSESSION = _compile(
    rf"(?:{_join('it we they that this you i there')} used to|used to {_join('be use run have go live')}|formerly)",
    r"^(?:previously|before that) $",
    rf"(?:was|were|had been) (?:previously|once)(?! {_join('decided agreed set chosen noted recorded stated')})",
    rf"(?:{_DETERMINER} {_OLD}(?! {_join('sessions? conversations? chats? notes? messages? discussions? decision')})"
    rf"(?: {_WORD}){{0,3}}(?: was| were| of)(?: {_WORD})?|{_DETERMINER} {_OLD}(?: {_WORD})?|{_OLD} {_VALUE}(?: is)?) $",
    rf"(?:(?<!the )(?<!get ){_CHANGE} (?:{_WORD} ){{0,5}}?(?:from|off|off of|out of)"
    rf"|took over (?:{_WORD} ){{0,3}}from|successor (?:of|to))"
    rf" (?:{_DETERMINER} )?(?:{_CONTENT_WORD} )?$",
    _join(
        """replac(?:ed|es|ing) supersed(?:ed|es|ing) overr(?:ides|ode) dropped abandoned retired deprecated scrapped
        ditched discarded reverted decommissioned discontinued (?:stopped|quit)_\\w+ing(?:_on|_with)? phased_out
        gave_up_on left (?:parted_ways|cut_ties)_with (?:ended|cancell?ed|terminated)_(?:our|the)_\\w+_with"""
    )
    + rf" (?:{_DETERMINER} )?(?:(?!back){_CONTENT_WORD} )?$",
)
POST_SUPERSESSION = re.compile(
    rf"(?:,|,? (?:which|who|that)|,? but (?:that|this|it)(?: {_WORD})??|\. (?:that|this)(?: {_WORD})??)? {_ADVERBS}(?:"
    rf"(?:{_BE}|(?:has|have|had) {_ADVERBS}been) {_ADVERBS}(?:\w+ed (?:but|and) {_ADVERBS})?(?:{_DISCARDED}|{_FALSE})"
    rf"|{_BE} {_DETERMINER} {_OLD}(?! (?:session|conversation))|(?:was|were) {_DETERMINER} (?:original|initial|first) "
    rf"|(?:was|were) (?:only|just|merely) |{_BE} {_ADVERBS}(?:changed|raised|lowered|updated) to (?!this|that)"
    rf"|(?:{_BE} )?no longer|(?:{_BE}|do|does) not (?:{_WORD} ){{0,4}}any ?(?:more|longer)|used to(?: be\b|{_END})"
    rf"|{_BE} {_ADVERBS}{_join('considered proposed suggested discussed tried')},? but"
    r"|fell through|gave way to)"
)
PAST = _compile(
    _join(
        """was were had did ran chose went used originally initially previously earlier at_first once started began
        considered proposed tried"""
    )
)
PAST_VERB = _compile(PAST.pattern, _join(r"\w+ed set said"))
SUCCESSOR = _compile(
    rf"{_join('is are (?<!change_)(?<!do_)it we they but and')} (?:now|currently)\b"
    r"(?! (?:in effect|the current|final|live|active))",
    rf"(?<=[,;.] ){_join('now currently today nowadays these_days')}",
    rf"(?<!change it )(?<!for ){_join('now today these_days')}{_END}",
    rf"but (?:we |you |\w+ly |then )*{_join('chose picked went_with settled_on opted_for')} (?!it\b|that|this)",
    rf"^ {_join('until till up_to')} (?!further|now|you|we decide)",
    rf"(?:current|new|latest) (?:{_WORD} ){{1,2}}is\b",
)
LATER_CHANGE = _compile(
    rf"{_join('but then later since before until afterwards subsequently however and')},? (?:{_WORD} ){{0,4}}?"
    rf"(?:{_CHANGE} (?:it |that |them |back |over )?to (?!this|that|it\b|match|avoid|fit|stay|keep)"
    rf"|(?:replaced|superseded) (?:it |that )?(?:by|with)|(?:changed|dropped it|abandoned it){_END})"
)
REAFFIRMATION = _compile(
    _join("still remains? unchanged again (?:not|never|nothing_has)_(?:been_)?changed? cancell?ed undone"),
    rf"back(?: there| where|{_END})",
)
ASIDE = re.compile(
    rf"\b{_DETERMINER} (?:former|previous|old) (?!session|conversation|chat){_WORD}, $"
    rf"|\(was $|^until (?:{_WORD} ){{1,4}}(?:was|were|used) $"
)
STRIKETHROUGH = re.compile(r"[^~\n]{0,20}~~(?!\w)")
ARROW = re.compile(r" ?(?:->|=>) ?\d")

# Guesses.
ALTERNATIVE = re.compile(
    rf"(?:, {_ITEM})*(?:,| -| \(|\.)? ?\bor,? (?P<alternative>"
    rf"(?!{_join('so else otherwise rather less fewer more later higher lower newer above below at_least not just')}"
    rf"|(?:{_WORD} ){{0,3}}?(?:will|would|gets?|fails?|risk)\b|{_join('i you about roughly approximately simply')})"
    rf"{_WORD}(?: {_CONTENT_WORD})?)"
)
PRECEDING_ALTERNATIVE = re.compile(
    rf"(?P<alternative>(?:\d\S* )?{_WORD})(?:,| \(|\.)? ?\bor,? "
    rf"(?:(?:{_POSSIBLY}|{_PREPOSITION}|{_DETERMINER}|it|be|is|was|else|even|also) )*$"
)
QUANTITY = re.compile(r"(?<![\w-])\d[\d.,]*[ -]?([a-z]?)")
CANDIDATES = _compile(
    _join("either whether (?:one|any)_of(?=_(?!the|our|your|my)|_the(?:se|_following)) guesses possibilities"),
    rf"{_join('options candidates choices alternatives contenders')} (?:{_WORD} ){{0,3}}?(?:are|were|includes?|be)\b",
    rf"{_join('possible plausible common typical popular')} (?:{_WORD} )?\w+s(?: are| include| would be|$)",
    rf"{_join('unsure unclear uncertain wonder wondering')} (?:if|that|about)",
)
RANGE = re.compile(r"\bbetween (?:\d\S* (?:\w+ )?and )?$|\b(?:any|some)(?:where|thing) from (?:\d\S* (?:\w+ )?to )?$")
UNDECIDED = _compile(
    rf"(?:not {_join('know sure certain tell say remember recall')}|no idea|unsure|unclear) which"
    rf"(?: one| of \w+)?(?: it is| is \w+| applies)?{_END}"
)
EXAMPLE = _compile(_join(r"such_as e\.g\. for_example for_instance like"))
POSSIBILITY = _compile(rf"{_POSSIBLY}(?! (?:not|have changed|be (?:wrong|out|stale|mistaken)|you|i|want|need|check))")
IGNORANCE = _compile(
    rf"(?:not {_join('know sure certain tell say remember recall determine')}|no idea|unsure|unclear)"
    rf"(?: for (?:sure|certain))?(?: which(?: one| of \w+| it is| is \w+)?)?{_END}",
    rf"{_join('guess guessing guesses one_of_(?:those|these|them) take_your_pick')}",
)
QUESTION = re.compile(rf"{_join('is was are were could might does did do_you_mean would_it')} ")
RETRACTION = re.compile(
    r"[?.,]* (?:- )?(?:(?:actually|wait|sorry),? no\b|(?<=[?] )no(?:pe)?[,.]|no,? wait|scratch that|correction:)"
)

# Labels: the text before a colon, the introduction of a list, a table's headers, and a remark after a mention.
NEGATION_LABEL = re.compile(
    rf"(?:{_WORD} )?(?:{_FALSE}|rejected|ruled out|not(?: (?:used|chosen|in use|it|these))?|no)(?: {_VALUE}| \w+s)?"
    r"|.*\b(?:none of|neither of|not any of|not one of) .*|.*\b(?:is|are|do) not(?: use)?"
)
SUPERSESSION_LABEL = re.compile(
    rf"(?:{_OLD}|{_DISCARDED}|previously|formerly|before|was|no longer \w+)(?: {_VALUE}s?)?"
    rf"|old (?!\w+s$){_WORD}"
    rf"|(?:the )?(?:previous|former|outdated|superseded) (?!session|conversation|note|decision){_WORD}"
    r"|(?:now|since) (?:retired|replaced|obsolete)|(?:replaced|superseded) by .*"
)
GUESS_LABEL = _compile(
    _join(
        "guesses possibilities candidates? (?:one|any)_of_the(?:se|_following) (?:one|any)_of$ (?:could|might|may)_be$"
    ),
    rf"{_join('possible plausible common typical likely')} (?:{_WORD} )?\w+s\b",
)
REMARK = re.compile(r" ?(?:[(:|]|- ) ?([^().;|\n]{1,60})")
LIST_MARKER = re.compile(r"(?:[-+•]|\d{1,2}[.)]) ")
